"""The routes of MCP sign-in."""

from typing import Any

from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import segment
from keeld.wire.mcp import McpAuthorized, McpCallback, McpRedirect, McpSignIn

_EITHER: Any = McpRedirect | McpAuthorized  # msgspec decodes a union, which is not a `type`


class McpRoutes:
    @operation
    def begin_mcp_sign_in(
        self, server: str, *, redirect_url: str | None = None
    ) -> Call[McpRedirect | McpAuthorized]:
        path = f"/v1/mcp/servers/{segment(server)}/signin"
        return Call("POST", path, _EITHER, McpSignIn(redirect_url), idempotent=True)

    @operation
    def finish_mcp_sign_in(
        self, server: str, state: str, code: str, *, iss: str | None = None
    ) -> Call[McpAuthorized]:
        body = McpCallback(server, state, code, iss)
        return Call("POST", "/v1/mcp/callback", McpAuthorized, body)
