"""The ring port's bytes: frames of a four-byte length and that much MessagePack."""

from typing import Annotated, Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from keeld.director.facts import Label
from keeld.director.messages import PeerFault

T = TypeVar("T")

OLDEST_PROTOCOL = 1
NEWEST_PROTOCOL = 1
MAX_FRAME = 256 << 10
MAX_GREETING = 1 << 10
KEEPALIVE = bytes(4)  # an empty frame

Version = Annotated[int, Meta(ge=1, le=65535)]


class Greeting(Struct, frozen=True, tag="keeld-ring"):
    """The first frame in each direction. Every release must be able to read every other's."""

    oldest: Version
    newest: Version
    purpose: Label

    def check(self) -> None:
        if self.oldest > NEWEST_PROTOCOL or self.newest < OLDEST_PROTOCOL:
            raise PeerFault(
                f"the peer speaks ring protocols {self.oldest} to {self.newest}, and this node "
                f"{OLDEST_PROTOCOL} to {NEWEST_PROTOCOL}; upgrade the older of the two"
            )


def greeting(purpose: str) -> Greeting:
    return Greeting(OLDEST_PROTOCOL, NEWEST_PROTOCOL, purpose)


def encode(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_FRAME:
        raise ValueError(f"a {type(message).__name__} of {len(body)} bytes does not fit a frame")
    return len(body).to_bytes(4) + body


class Frames:
    """Bytes in, the bodies of frames out."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self, limit: int = MAX_FRAME) -> bytes | None:
        if len(self._buffer) < 4:
            return None
        length = int.from_bytes(self._buffer[:4])
        if length > limit:
            raise PeerFault(
                f"the peer announced a frame of {length} bytes, and the limit is {limit}; check "
                "that it is a keeld ring port, and that director.tls is set on both or on neither"
            )
        if len(self._buffer) < 4 + length:
            return None
        body = bytes(self._buffer[4 : 4 + length])
        del self._buffer[: 4 + length]
        return body


class _TaggedArray(Struct, array_like=True):
    type: str


class _TaggedMap(Struct):
    type: str


class Decoder(Generic[T]):
    """For a struct, or a union of tagged ones."""

    def __init__(self, kinds: Any) -> None:
        configs = [kind.__struct_config__ for kind in get_args(kinds) or [kinds]]
        self._decoder = msgspec.msgpack.Decoder(kinds)
        self._tags = {config.tag for config in configs}
        self._envelope = msgspec.msgpack.Decoder[_TaggedArray | _TaggedMap](
            _TaggedArray if configs[0].array_like else _TaggedMap
        )

    def decode(self, body: bytes) -> T | None:
        """None for a keepalive, and for a kind of message that only a later release knows."""
        try:
            try:
                return self._decoder.decode(body) if body else None
            except msgspec.ValidationError:
                if None in self._tags or self._envelope.decode(body).type in self._tags:
                    raise
                return None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise PeerFault(f"the peer sent a malformed message: {str(error)[:200]}") from None
