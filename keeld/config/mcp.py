"""The keys of `mcp_servers`."""

from typing import Annotated

from msgspec import Meta

from keeld.config.tools import Approval, Patterns
from keeld.config.values import Millis, Mistake, Section, Url

ServerName = Annotated[
    str,
    Meta(
        pattern=r"^(?!.*__)[A-Za-z0-9]([A-Za-z0-9_-]{0,30}[A-Za-z0-9])?\Z",
        description="a name of at most 32 letters, digits, dashes and single underscores",
    ),
]


class McpServer(Section, frozen=True):
    command: tuple[str, ...] = ()
    url: Url | None = None
    approval: Approval = ()
    replay_safe: Patterns = ()
    timeout_ms: Millis = 300_000

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise Mistake("command", "give either a command or a url")
