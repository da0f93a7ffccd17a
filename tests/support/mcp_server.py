"""An MCP server built with the SDK: over stdio, or over HTTP if it is given a port."""

import json
import os
import subprocess
import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("lab", log_level="ERROR")


@server.tool()
async def about(context: Context) -> str:
    """Say what this process knows."""
    meta = dict(context.request_context.meta or {})
    return json.dumps({"pid": os.getpid(), "env": dict(os.environ), "meta": meta})


@server.tool()
async def breed() -> str:
    """Leave a process behind, in a session of its own."""
    return str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)


@server.tool()
async def crash() -> str:
    """Die before answering."""
    os._exit(1)


if __name__ == "__main__":
    print("my key is", repr(os.environ.get("LAB_KEY")), file=sys.stderr, flush=True)
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
