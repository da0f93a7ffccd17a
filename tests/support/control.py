"""A node's control listener: its configuration, and a plain HTTPS client for it."""

import httpx2 as httpx

from tests.support.node import merged
from tests.support.postgres import free_port

TOKENS = {role: f"a-token-for-the-{role}" for role in ("viewer", "operator", "admin")}
RUNTIME = "/admin/runtime"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Control:
    """`make_node(**control.config)`, then `control.post("/admin/runtime/reload")` as the admin.

    `settings` are merged over `observability.control_api`. Each role has a token, whose actor is
    "the-<role>". No connection is kept, so there is nothing to close and a restart breaks none.
    """

    def __init__(self, **settings):
        tokens = [
            {"token": token, "role": role, "actor_id": f"the-{role}"}
            for role, token in TOKENS.items()
        ]
        default = {"enabled": True, "required": True, "auth": {"bearer_tokens": tokens}}
        self.settings = merged(default | {"port": free_port()}, settings)
        self.config = {"observability": {"control_api": self.settings}}
        self.port = self.settings["port"]
        self.url = f"https://127.0.0.1:{self.port}"
        self.token = TOKENS["admin"]
        self.http = self.client(self.token, limits=httpx.Limits(max_keepalive_connections=0))
        self.get, self.post = self.http.get, self.http.post

    def client(self, token=None, verify=False, **options):
        return httpx.Client(
            base_url=self.url,
            headers=bearer(token) if token else {},
            timeout=60,
            trust_env=False,
            verify=verify,
            **options,
        )


def audited(node, **fields):
    """The audit events in the node's log that have these values."""
    events = [record for record in node.log() if "schema_version" in record]
    return [event for event in events if fields.items() <= event.items()]
