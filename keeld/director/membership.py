"""Who is in the ring. Standings merge in any order, by incarnation and then by state."""

import zlib
from dataclasses import dataclass

from msgspec.structs import replace

from keeld.director.member import Member, ring_order
from keeld.director.messages import PeerFault, Standing, State

MAX_ENTRIES = 1024
# A removal raises the incarnation by more than refutations that cross it on the way can.
REMOVAL_LEAP = 1_000_000
MAX_LEAD = 2**48  # no clock is so far ahead, and a refutation needs room above the claim
# When a partition heals, each side brings old tombstones of the other. Those they accuse stay
# members for as long as a refutation may take, so that healing does not empty the ring.
OLD_NEWS = 1.0
BENEFIT_OF_DOUBT = 3.0


@dataclass(slots=True)
class Entry:
    member: Member
    state: State
    since: float
    place: tuple[int, int, int]
    worth_telling: bool = True

    def standing(self, now: float) -> Standing:
        age = 0 if self.state is State.ALIVE else max(0, round(1000 * (now - self.since)))
        return Standing(self.member, self.state, age)


class Membership:
    def __init__(self, me: Member, tombstone: float, now: float) -> None:
        self.tombstone = tombstone
        self._own = Entry(me, State.ALIVE, now, ring_order(me.addr))
        self._entries = {me.addr: self._own}
        self._doubted: dict[str, float] = {}
        self._next_expiry = float("inf")
        self.news: dict[str, Entry] = {}  # for the ring to spread and clear
        self.live: dict[str, Member] = {}  # in ring order
        self.left: str | None = None
        self.right: str | None = None
        self.digest = 0
        self._arrange()

    @property
    def me(self) -> Member:
        return self._own.member

    @property
    def out(self) -> bool:
        """Whether this node was removed, or has left."""
        return self._own.state is not State.ALIVE

    def own_standing(self, now: float) -> Standing:
        return self._own.standing(now)

    def standings(self, now: float) -> list[Standing]:
        return [entry.standing(now) for entry in self._entries.values()]

    def tombstones(self, now: float) -> list[tuple[str, float]]:
        return [
            (addr, now - entry.since)
            for addr, entry in sorted(self._entries.items(), key=lambda item: item[1].place)
            if addr not in self.live and now - entry.since < self.tombstone
        ]

    def is_removed(self, addr: str) -> bool:
        return addr in self._entries and self._entries[addr].state is State.REMOVED

    def merge(self, standings: list[Standing], now: float) -> None:
        try:
            places = [ring_order(standing.member.addr) for standing in standings]
        except ValueError as error:
            raise PeerFault("a member's address is not a numeric ip:port") from error
        if any(each.member.incarnation > self.me.incarnation + MAX_LEAD for each in standings):
            raise PeerFault("a member's incarnation is impossibly high")
        changed = False
        for standing in standings:  # first, since it decides whether the others matter
            if standing.member.addr == self.me.addr:
                changed |= self._answer(standing, now)
        for standing, place in zip(standings, places, strict=True):
            if standing.member.addr != self.me.addr and not self.out:
                changed |= self._adopt(standing, place, now)
        if changed:
            self._arrange()

    def bury(self, member: Member, now: float) -> bool:
        """Declare it dead, unless it has been heard of since in a later incarnation."""
        if self.live.get(member.addr) != member or member.addr in self._doubted:
            return False
        self.merge([Standing(member, State.DEAD)], now)
        return True

    def remove(self, addr: str, now: float) -> None:
        if addr in self._entries and not self.is_removed(addr):
            self._overrule(addr, REMOVAL_LEAP, State.REMOVED, now)

    def readmit(self, addr: str, now: float) -> None:
        """Turn a removal into a death, which the member is free to refute."""
        if self.is_removed(addr):
            self._overrule(addr, 1, State.DEAD, now)

    def leave(self, now: float) -> None:
        if not self.out:
            self._become(self.me.incarnation, State.DEAD, now)
            self._arrange()

    def expire(self, now: float) -> bool:
        """Whether anything was due. Removals are kept, so that they hold."""
        if now < self._next_expiry:
            return False
        self._doubted = {addr: until for addr, until in self._doubted.items() if until > now}
        self._entries = {
            addr: entry
            for addr, entry in self._entries.items()
            if entry.state is not State.DEAD or entry is self._own or self._ends(entry) > now
        }
        self._arrange()
        return True

    def _ends(self, entry: Entry) -> float:
        return self._doubted.get(entry.member.addr, entry.since + self.tombstone)

    def _overrule(self, addr: str, leap: int, state: State, now: float) -> None:
        member = self._entries[addr].member
        self.merge([Standing(replace(member, incarnation=member.incarnation + leap), state)], now)

    def _answer(self, said: Standing, now: float) -> bool:
        """Refute what is said of this address, unless it is the removal of this very process."""
        if _rank(said) <= _rank(self._own) or self._own.state is State.DEAD:
            return False
        if said.state is State.REMOVED and said.member.key == self.me.key:
            self._become(said.member.incarnation, State.REMOVED, now)
        else:
            self._become(said.member.incarnation + 1, State.ALIVE, now)
        return True

    def _become(self, incarnation: int, state: State, now: float) -> None:
        own = self._own
        own.member, own.state, own.since = replace(self.me, incarnation=incarnation), state, now
        if self.out:
            self._entries, self._doubted, self.news = {self.me.addr: own}, {}, {}
        self.news[self.me.addr] = own

    def _adopt(self, said: Standing, place: tuple[int, int, int], now: float) -> bool:
        addr, age = said.member.addr, said.age_ms / 1000
        old = self._entries.get(addr)
        if old and _rank(said) <= _rank(old):
            return False
        if not old and said.state is State.DEAD and age >= self.tombstone:
            return False
        if not old and len(self._entries) >= MAX_ENTRIES and not self._make_room():
            return False
        if said.state is State.DEAD and age > OLD_NEWS and addr in self.live:
            self._doubted.setdefault(addr, now + BENEFIT_OF_DOUBT)
        else:
            self._doubted.pop(addr, None)
        # A stranger's tombstone stops here, or it could circle a ring that forgets it every lap.
        worth_telling = old is not None or said.state is not State.DEAD
        entry = Entry(said.member, said.state, now - age, place, worth_telling)
        self._entries[addr] = self.news[addr] = entry
        return True

    def _make_room(self) -> bool:
        gone = [(e.since, addr) for addr, e in self._entries.items() if e.state is not State.ALIVE]
        if gone:
            _, oldest = min(gone)
            del self._entries[oldest]
            self._doubted.pop(oldest, None)
        return bool(gone)

    def _arrange(self) -> None:
        self.live, self._next_expiry, lasting = {}, float("inf"), []
        for entry in sorted(self._entries.values(), key=lambda entry: entry.place):
            member = entry.member
            if entry.state is State.ALIVE or entry is self._own or member.addr in self._doubted:
                self.live[member.addr] = member
            if entry.state is not State.DEAD:
                lasting.append(f"{member.addr} {member.incarnation} {entry.state:d}")
            elif entry is not self._own:
                self._next_expiry = min(self._next_expiry, self._ends(entry))
        self.digest = zlib.crc32("\n".join(lasting).encode())
        ring = list(self.live)
        index = ring.index(self.me.addr)
        self.left = ring[index - 1] if len(ring) > 1 else None
        self.right = ring[(index + 1) % len(ring)] if len(ring) > 1 else None


def _rank(of: Standing | Entry) -> tuple[int, int, int]:
    return of.member.incarnation, of.state, of.member.key
