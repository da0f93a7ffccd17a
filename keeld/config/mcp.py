"""The keys of `mcp_servers`."""

import json
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta

from keeld.config.tools import Approval, Patterns
from keeld.config.values import Count, Millis, Mistake, Secret, Section, Url

ServerName = Annotated[
    str,
    Meta(
        pattern=r"^(?!.*__)[A-Za-z0-9]([A-Za-z0-9_-]{0,30}[A-Za-z0-9])?\Z",
        description="a name of at most 32 letters, digits, dashes and single underscores",
    ),
]
VariableName = Annotated[
    str, Meta(pattern=r"^[^=\s]+\Z", description="a variable's name, with no = or space")
]
HeaderName = Annotated[
    str, Meta(pattern=r"^[A-Za-z0-9_-]+\Z", description="a header's name, such as Authorization")
]
Scope = Annotated[str, Meta(pattern=r"^[!#-\[\]-~]+\Z", description="one scope, with no space")]


class OAuth(Section, frozen=True):
    client_id: str | None = None
    client_secret: Secret | None = None
    scopes: tuple[Scope, ...] | None = None
    issuer: Url | None = None

    def __post_init__(self) -> None:
        if self.client_secret and not self.client_id:
            raise Mistake("client_secret", "needs client_id as well")


class McpServer(Section, frozen=True):
    command: tuple[str, ...] = ()
    env: dict[VariableName, Secret] = {}
    cwd: Path | None = None
    url: Url | None = None
    headers: dict[HeaderName, Secret] = {}
    oauth: OAuth | None = None
    approval: Approval = ()
    replay_safe: Patterns = ()
    timeout_ms: Millis = 300_000
    start_wait_ms: Millis = 20_000
    idle_ms: Millis = 600_000
    max_connections: Count = 32

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise Mistake("command", "give either a command or a url")
        if self.command and not self.command[0]:
            raise Mistake("command", "the first item is empty; name a program")
        for key in ("env", "cwd") if self.url else ("headers", "oauth"):
            if getattr(self, key):
                raise Mistake(key, f"has no effect with a {'url' if self.url else 'command'}")
        for name, secret in self.headers.items():
            if not secret.value.isascii():
                raise Mistake(f"headers.{name}", "a header's value must be ASCII")
        if self.oauth and self.has_authorization:
            raise Mistake("oauth", "has no effect with an Authorization header; remove one")

    @property
    def has_authorization(self) -> bool:
        return "authorization" in map(str.lower, self.headers)

    @property
    def endpoint(self) -> object:
        """What a connection is made from. The other keys can change under one that is open."""
        return self.command, self.env, self.cwd, self.url, self.headers, self.oauth

    def redact(self, text: str) -> str:
        """For a server's complaints, which may quote a secret, or the token after `Bearer`."""
        for secret in (*self.env.values(), *self.headers.values()):
            whole = secret.value
            password = re.findall(r"://[^/:@]*:([^@]+)@", whole)
            escaped = [json.dumps(whole)[1:-1], repr(whole)[1:-1], quote(whole, safe="")]
            for part in (whole, *escaped, whole.rpartition(" ")[2], *password):
                if len(part) >= 8:  # `DEBUG: 1` must not blot out every digit one
                    text = text.replace(part, "[secret]")
        return text
