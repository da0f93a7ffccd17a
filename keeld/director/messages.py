"""What travels on a link between two members. docs/ring-protocol.md tells when and why."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Annotated, TypeVar

from msgspec import Meta, Struct, msgpack

from keeld.director.directory import PARTS
from keeld.director.facts import Clock, Fact, Label
from keeld.director.member import Member

T = TypeVar("T")

BATCH_ITEMS = 500
BATCH_BYTES = 128 * 1024

Digest = Annotated[int, Meta(ge=0, lt=2**32)]
PartNumber = Annotated[int, Meta(ge=0, lt=PARTS)]
Facts = Annotated[list[Fact], Meta(max_length=BATCH_ITEMS)]


class PeerFault(Exception):
    """The peer broke the protocol, so its link must be closed."""


class State(IntEnum):
    """Of two standings with one incarnation, the higher state holds."""

    ALIVE = 0
    DEAD = 1
    REMOVED = 2


class Standing(Struct, frozen=True, array_like=True):
    member: Member
    state: State
    age_ms: Clock = 0  # of a tombstone


class Hello(Struct, frozen=True, tag="hello"):
    """The first message in each direction."""

    sender: Standing
    clock: Clock


class Roster(Struct, frozen=True, tag="roster"):
    """All that the sender knows of the members, or only what it has just learnt."""

    standings: Annotated[list[Standing], Meta(max_length=BATCH_ITEMS)]


class Event(Struct, frozen=True, tag="event"):
    origin: Label
    incarnation: Clock  # the one that the origin started with
    key: int  # tells two processes apart even if their clocks gave them one incarnation
    seq: Clock
    facts: Facts


class Heartbeat(Struct, frozen=True, tag="heartbeat"):
    roster: Digest
    digests: Annotated[list[Digest], Meta(min_length=1, max_length=PARTS)]


class Want(Struct, frozen=True, tag="want"):
    number: PartNumber


class Part(Struct, frozen=True, tag="part"):
    """A piece of the answer to a `Want`."""

    facts: Facts
    last: bool


Message = Hello | Roster | Event | Heartbeat | Want | Part


def batches(items: list[T]) -> Iterator[list[T]]:
    """Pieces that each fit in one message."""
    for start in range(0, len(items), BATCH_ITEMS):
        batch = items[start : start + BATCH_ITEMS]
        if len(batch) > 1 and len(msgpack.encode(batch)) > BATCH_BYTES:
            yield from batches(batch[: len(batch) // 2])
            yield from batches(batch[len(batch) // 2 :])
        else:
            yield batch
