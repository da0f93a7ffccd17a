"""Opaque cursors for keyset pagination."""

import base64
from typing import TypeVar

import msgspec

from keeld.errors import Invalid

T = TypeVar("T")


def encode(*position: object) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode().rstrip("=")


def decode(cursor: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor + "=="), type=shape)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise Invalid("`after` must be the `nextCursor` of an earlier page") from None
