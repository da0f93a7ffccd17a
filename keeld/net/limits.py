"""How long, in seconds, and how much a client may keep a listener waiting."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    handshake: float = 10
    head: float = 10  # for a whole request head, from its first byte or a new connection
    head_bytes: int = 32 * 1024
    body: float = 30  # how far a request body may fall behind `body_rate`
    body_rate: int = 1024  # bytes a second
    idle: float = 75  # longer than the minute for which proxies commonly keep a connection
    write: float = 30  # for each 64 KiB
    linger: float = 30  # for the client to finish sending, and read our last reply
    grace: float = 1  # of answering with `Connection: close` before a listener ends
