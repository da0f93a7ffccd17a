"""An MCP server and its authorization server, both the SDK's, in a process of their own.

Refresh tokens work once. The browser names its user by adding `&user=` to the consent page.
"""

import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2 as httpx

from tests.support.node import eventually
from tests.support.postgres import free_port

CLIENT = {"client_id": "registered-by-hand", "client_secret": "the-secret-of-that-client"}
APPLICATION = "http://127.0.0.1/signed-in"  # that client's redirect URL, which nobody visits


class OAuthServer:
    def __init__(self, port):
        self.origin = f"http://127.0.0.1:{port}"
        self.url = f"{self.origin}/mcp"
        self.http = httpx.Client(base_url=self.origin, timeout=60, trust_env=False, verify=False)

    def control(self, **changes):
        """Returns the server's records."""
        return self.http.post("/control", json=changes).json()

    def consent(self, authorization_url, user):
        """Acts as the browser, and returns the URL that it is sent back to."""
        page = self.http.get(authorization_url).headers["location"]
        return httpx.URL(self.http.get(f"{page}&user={user}").headers["location"])

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.control()


@contextmanager
def oauth_server():
    port = free_port()
    server = OAuthServer(port)
    command = [sys.executable, "-m", "tests.support.oauth_server", str(port)]
    with server.http, subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            eventually(server.is_up, 60)
            yield server
        finally:
            process.kill()


def serve(port):
    import anyio
    from mcp.server.auth import provider as sdk
    from mcp.server.auth.middleware.auth_context import get_access_token
    from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
    from mcp.server.mcpserver import MCPServer
    from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
    from mcp.types import CallToolResult, TextContent
    from starlette.responses import JSONResponse, RedirectResponse

    origin = f"http://127.0.0.1:{port}"
    by_hand = OAuthClientInformationFull(
        **CLIENT,
        redirect_uris=[APPLICATION],
        token_endpoint_auth_method="client_secret_basic",
        scope="use extra",
    )
    clients, asked, codes, access, refresh = {by_hand.client_id: by_hand}, {}, {}, {}, {}
    records = {"secrets": [], "refreshes": 0, "reuses": 0, "rejections": 0}
    knobs = {"life": 3600, "down": False, "refresh_after_rejections": 0}

    def new_secret():
        records["secrets"].append(secrets.token_hex(16))
        return records["secrets"][-1]

    def issue(grant):
        fields = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
        one, other = new_secret(), new_secret()
        access[one] = sdk.AccessToken(token=one, **fields)
        refresh[other] = sdk.RefreshToken(token=other, **fields)
        return OAuthToken(access_token=one, refresh_token=other, expires_in=knobs["life"])

    class Provider:
        async def get_client(self, client_id):
            return clients.get(client_id)

        async def register_client(self, client):
            clients[client.client_id] = client
            records["secrets"] += filter(None, [client.client_secret])

        async def authorize(self, client, params):
            asked[params.state] = client, params
            return f"{origin}/consent?state={params.state}"

        async def load_authorization_code(self, client, code):
            return codes.pop(code, None)

        async def exchange_authorization_code(self, client, code):
            return issue(code)

        async def load_refresh_token(self, client, token):
            records["reuses"] += token not in refresh
            return refresh.get(token) if knobs["down"] else refresh.pop(token, None)

        async def exchange_refresh_token(self, client, token, scopes):
            if knobs["down"]:
                raise sdk.TokenError("invalid_request")
            while records["rejections"] < knobs["refresh_after_rejections"]:
                await anyio.sleep(0.01)
            await anyio.sleep(0.2)  # room for a second refresh to arrive, if one is coming
            records["refreshes"] += 1
            return issue(token)

        async def load_access_token(self, token):
            records["rejections"] += token not in access
            return access.get(token)

    settings = AuthSettings(
        issuer_url=origin,
        resource_server_url=f"{origin}/mcp",
        validate_token_resource=True,
        required_scopes=["use"],
        client_registration_options=ClientRegistrationOptions(enabled=True),
    )
    server = MCPServer("guarded", auth=settings, auth_server_provider=Provider(), log_level="ERROR")

    @server.tool()
    async def whoami() -> str:
        token = get_access_token()
        return f"{token.subject}: {' '.join(token.scopes)}"

    @server.tool()
    async def complain() -> CallToolResult:
        text = f"no luck with {get_access_token().token}"
        return CallToolResult(content=[TextContent(type="text", text=text)], is_error=True)

    @server.custom_route("/consent", ["GET"])
    async def consent(request):
        client, params = asked.pop(request.query_params["state"])
        code = new_secret()
        codes[code] = sdk.AuthorizationCode(
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 300,
            subject=request.query_params["user"],
            **params.model_dump(exclude={"state"}),
        )
        back = sdk.construct_redirect_uri(
            str(params.redirect_uri), code=code, state=params.state, iss=origin
        )
        return RedirectResponse(back, 302)

    @server.custom_route("/.well-known/{document}/careless", ["GET"])
    async def careless(request):
        """Both metadata documents of a server that wants its tokens fetched in the clear."""
        own = f"{origin}/careless"
        resource = {"resource": own, "authorization_servers": [own]}
        return JSONResponse(resource | {"issuer": own, "token_endpoint": "http://tokens.invalid"})

    @server.custom_route("/control", ["POST"])
    async def control(request):
        changes = await request.json()
        for key, tokens in (("expire", access), ("revoke", access), ("revoke", refresh)):
            for token in [each for each in tokens.values() if each.subject == changes.get(key)]:
                del tokens[token.token]
        knobs.update(changes)
        return JSONResponse(records)

    server.run("streamable-http", port=port)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
