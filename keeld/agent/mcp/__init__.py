"""Tools from MCP servers. Only `connection` and what it imports need the SDK."""
