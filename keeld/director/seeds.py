"""From the configured peers, which may be host names, to the addresses that the ring dials."""

import logging
import socket
from collections.abc import Callable
from ipaddress import ip_address

import trio

from keeld.director.member import join, split

LOOKUP_TIMEOUT = 5.0
LOOKUP_EVERY = 30.0
LOOKUP_RETRY = 2.0

log = logging.getLogger(__name__)


def numeric(peer: str) -> str | None:
    """The one spelling of `ip:port`. None for a host name."""
    host, port = split(peer)
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return join(str(ip), port)


async def follow(peer: str, family: int, found: Callable[[str, set[str]], None]) -> None:
    """Look a host name up now and then. While that fails, its last addresses stand."""
    host, port = split(peer)
    failing = False
    while True:
        try:
            with trio.fail_after(LOOKUP_TIMEOUT):
                answers = await trio.socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
        except (OSError, UnicodeError, trio.TooSlowError) as error:
            if not failing:
                log.warning(
                    "cannot look up a peer; check director.peers",
                    extra={"peer": peer, "error": str(error) or "timed out"},
                )
            failing = True
        else:
            failing = False
            found(peer, {addr for each in answers if (addr := numeric(f"{each[4][0]}:{port}"))})
        await trio.sleep(LOOKUP_RETRY if failing else LOOKUP_EVERY)
