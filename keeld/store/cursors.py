"""Opaque cursors for keyset pagination."""

import base64
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

from keeld.errors import Invalid

T = TypeVar("T")

EARLIEST = datetime(1970, 1, 1, tzinfo=UTC)
LATEST = datetime(9999, 1, 1, tzinfo=UTC)


def bounded(moment: datetime) -> datetime:
    """A client's time may lie so near the calendar's ends that it overflows on its way to UTC."""
    return max(EARLIEST, min(moment, LATEST))


def encode(*position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode().rstrip("=")


def decode(cursor: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=shape)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise Invalid("`after` must be the `nextCursor` of an earlier page") from None
