"""The table of pins, in buckets that can be compared, sent and swept a little at a time."""

import sys
import zlib
from collections.abc import Callable, Iterator

from msgspec import Struct

from keeld.director.facts import Pinned

BUCKETS = 256
MAX_PINS = 1_000_000  # past this, users go by their hash alone


class Pin(Struct, gc=False):
    clock: int
    origin: str
    backend: str
    expires: float


class Pins:
    """`is_void` tells the pins that a flush has dropped."""

    def __init__(self, is_void: Callable[[str, int], bool]) -> None:
        self._is_void = is_void
        self._buckets: list[dict[int, Pin]] = [{} for _ in range(BUCKETS)]
        self._sweeping = 0
        self.digests = [0] * BUCKETS
        self.count = 0

    def get(self, hash: int, now: float) -> Pin | None:
        pin = self._buckets[hash % BUCKETS].get(hash)
        return pin if pin and pin.backend and self._holds(pin, now) else None

    def merge(self, fact: Pinned, now: float) -> bool:
        """Whether the fact was news, beyond a longer life."""
        new = Pin(
            fact.clock, sys.intern(fact.origin), sys.intern(fact.backend), now + fact.ttl_ms / 1000
        )
        old = self._buckets[fact.hash % BUCKETS].get(fact.hash)
        if old and (old.clock, old.origin) == fact.stamp and old.backend == fact.backend:
            old.expires = max(old.expires, new.expires)
            return False
        if old and (old.clock, old.origin, old.backend) > (*fact.stamp, fact.backend):
            return False
        if old:
            self._drop(fact.hash)
        if not self._holds(new, now) or (self.count >= MAX_PINS and not fact.user):
            return False
        self._buckets[fact.hash % BUCKETS][fact.hash] = new
        self._account(fact.hash, new, +1)
        return True

    def bucket(self, number: int, now: float) -> Iterator[tuple[int, Pin]]:
        """Its pins that hold, dropped ones among them."""
        return ((h, pin) for h, pin in self._buckets[number].items() if self._holds(pin, now))

    def sweep(self, now: float, buckets: int) -> None:
        for _ in range(buckets if self.count else 0):
            self._sweeping = (self._sweeping + 1) % BUCKETS
            bucket = self._buckets[self._sweeping]
            for hash in [hash for hash, pin in bucket.items() if not self._holds(pin, now)]:
                self._drop(hash)

    def _holds(self, pin: Pin, now: float) -> bool:
        return pin.expires > now and not self._is_void(pin.backend, pin.clock)

    def _drop(self, hash: int) -> None:
        self._account(hash, self._buckets[hash % BUCKETS].pop(hash), -1)

    def _account(self, hash: int, pin: Pin, sign: int) -> None:
        checksum = zlib.crc32(f"{hash} {pin.clock} {pin.origin} {pin.backend}".encode())
        # A sum, since equal differences in two pins would cancel out under CRC's own XOR.
        self.digests[hash % BUCKETS] = (self.digests[hash % BUCKETS] + sign * checksum) % 2**32
        self.count += sign
