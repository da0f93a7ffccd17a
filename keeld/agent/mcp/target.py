"""What a connection is made to, and how one fails."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID

from keeld.config.mcp import McpServer

if TYPE_CHECKING:
    import httpx2

MAX_MESSAGE_BYTES = 16 << 20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE_BYTES >> 20} MiB"


@dataclass(frozen=True)
class Target:
    """One server, for one tenant."""

    name: str
    settings: McpServer
    tenant: UUID
    folder: Path  # where relative paths start

    @property
    def log_fields(self) -> dict[str, object]:
        return {"server": self.name, "tenant": self.tenant}


# Asked each time that a connection to a `url` is made. Signs that connection's requests.
AuthFor = Callable[[Target], "httpx2.Auth | None"]


class Broken(Exception):
    """The connection is over, for the reason given."""


class Expired(Exception):
    """The server no longer knows the session, and so did not act on the request."""
