"""Whom to dial, and when: members at once, seeds patiently, lost members ever more rarely."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from random import Random

# The least and the most seconds between attempts.
MEMBER_PACE = 0.05, 1.0
SEED_PACE = 0.2, 10.0
LOST_PACE = 1.0, 60.0
FORGET_LOST_AFTER = 7 * 86_400.0
MAX_LOST = 256


@dataclass(slots=True)
class Backoff:
    since: float
    due: float


class Dialing:
    def __init__(self, seeds: list[str], random: Random) -> None:
        self._random = random
        self._lost: dict[str, float] = {}
        self._backoffs: dict[str, Backoff] = {}
        self._paces: dict[str, tuple[float, float]] = {}
        self._aliases: dict[str, str] = {}
        self.seeds = list(seeds)
        self.added: list[str] = []

    def lose(self, addr: str, now: float) -> None:
        if addr not in self._lost:
            self._lost[addr] = now
            self._backoffs[addr] = Backoff(now, now + self._random.uniform(0.5, 1.0))
        if len(self._lost) > MAX_LOST:
            del self._lost[next(iter(self._lost))]

    def find(self, addr: str, now: float) -> None:
        """It is alive again, so the long wait that its absence earned no longer applies."""
        if backoff := self._backoffs.get(addr):
            backoff.since, backoff.due = now, min(backoff.due, now + MEMBER_PACE[1])

    def forget(self, addr: str) -> None:
        self._lost.pop(addr, None)

    def hurry(self, addr: str) -> None:
        self._backoffs.pop(addr, None)

    def reached(self, dialed: str, addr: str) -> None:
        self._aliases[dialed] = addr

    def aim(self, members: list[str], live: Collection[str], now: float) -> None:
        """Dial these `members`, and every seed or lost member that does not lead to one `live`."""
        self._lost = {
            addr: since
            for addr, since in self._lost.items()
            if addr not in live and now - since < FORGET_LOST_AFTER
        }
        known = dict.fromkeys(self._lost, LOST_PACE)
        known |= dict.fromkeys(self.seeds + self.added, SEED_PACE)
        self._aliases = {alias: addr for alias, addr in self._aliases.items() if alias in known}
        self._paces = {
            addr: pace
            for addr, pace in known.items()
            if addr not in live and self._aliases.get(addr) not in live
        } | dict.fromkeys(members, MEMBER_PACE)
        self._backoffs = {a: b for a, b in self._backoffs.items() if a in known or a in live}

    def due(self, is_busy: Callable[[str], bool], now: float) -> list[str]:
        """Each address returned counts as tried; the wait grows with the time spent trying."""
        due = []
        for addr, (least, most) in self._paces.items():
            backoff = self._backoffs.get(addr)
            if (backoff and backoff.due > now) or is_busy(addr):
                continue
            since = backoff.since if backoff else now
            wait = min(max((now - since) / 3, least), most) * self._random.uniform(0.5, 1.0)
            self._backoffs[addr] = Backoff(since, now + wait)
            due.append(addr)
        return due
