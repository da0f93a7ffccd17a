"""One member's part in the ring, as a pure state machine: each input returns what to do.

The driver owns sockets and time. docs/ring-protocol.md describes the protocol.
"""

from dataclasses import dataclass, field
from random import Random
from typing import Literal

from keeld.director.dialing import Dialing
from keeld.director.directory import Directory
from keeld.director.gossip import Repair, Seen
from keeld.director.member import Member
from keeld.director.membership import Membership
from keeld.director.messages import (
    Event,
    Heartbeat,
    Hello,
    Message,
    Part,
    PeerFault,
    Roster,
    Standing,
    State,
    Want,
    batches,
)

HEARTBEAT = 1.0
CLOSE_AFTER = 4.0  # of silence; sooner than death, so that a new link gets its chance
DEAD_AFTER = 6.0
LINGER = 2.0  # a link that is not needed stays this long, for what is still on its way
LONGEST_TICK = 0.5  # what a tick is later than this was this node's own absence
FACTS_PER_FLUSH = 2000


@dataclass(frozen=True, slots=True)
class Dial:
    addr: str


@dataclass(frozen=True, slots=True)
class Send:
    link: int
    message: Message


@dataclass(frozen=True, slots=True)
class Close:
    link: int
    reason: str


Effect = Dial | Send | Close


@dataclass(slots=True)
class Counters:
    events_applied: int = 0
    duplicates: int = 0
    deaths_declared: int = 0
    missed_heartbeats: int = 0
    syncs: int = 0  # parts fetched


@dataclass(slots=True, eq=False)
class Link:
    id: int
    dialed: str | None
    opened: float
    needed: float  # when it last was
    heard: float  # by the waking clock
    peer: Member | None = None  # once it has said hello
    beat: float = 0.0  # when the next heartbeat is due
    missed: int = 0
    repair: Repair = field(default_factory=Repair)


class Ring:
    def __init__(
        self,
        me: Member,
        seeds: list[str],
        directory: Directory,
        *,
        tombstone: float,
        random: Random,
        now: float,
    ) -> None:
        self._directory = directory
        self._membership = Membership(me, tombstone, now)
        self._dialing = Dialing(seeds, random)
        self._seen = Seen()
        self._first_incarnation = me.incarnation
        self._seq = 0
        self._links: dict[int, Link] = {}
        self._best: dict[str, Link] = {}  # for each member that there is a link to
        self._dials: dict[str, Member | None] = {}  # under way, and whom each expects
        self._watched: dict[str, float] = {}  # members that owe a sign of life, since when
        self._roll_call: set[str] = set()  # watched until they answer, though not neighbours
        self._invited: set[str] = set()  # added by an operator, and not met since
        self._ticked = now
        self._awake = 0.0  # the waking clock: it stands still while this node does
        self._left = False
        self._effects: list[Effect] = []
        self.counters = Counters()
        self._review(now)

    # Reading

    @property
    def me(self) -> Member:
        return self._membership.me

    def members(self) -> list[Member]:
        return list(self._membership.live.values())

    def tombstones(self, now: float) -> list[tuple[str, float]]:
        return self._membership.tombstones(now)

    def watermark(self, addr: str) -> int | None:
        member = self._membership.live.get(addr)
        return self._seen.watermark(addr, member.key) if member else None

    def link_state(
        self, addr: str, now: float
    ) -> tuple[Literal["left", "right", "both"], float | None] | None:
        left, right = addr == self._membership.left, addr == self._membership.right
        if not (left or right):
            return None
        age = now - self._best[addr].opened if addr in self._best else None
        return "both" if left and right else "left" if left else "right", age

    # Inputs

    def set_tombstone(self, seconds: float) -> None:
        self._membership.tombstone = seconds

    def tick(self, now: float) -> list[Effect]:
        self._awake += min(now - self._ticked, LONGEST_TICK)
        self._ticked = now
        self._directory.pins.sweep(now)
        if self._membership.expire(now):
            self._review(now)
        for link in list(self._links.values()):
            self._tend(link, now)
        for addr, since in list(self._watched.items()):
            if self._awake - since > DEAD_AFTER and self._bury(self._membership.live[addr], now):
                # It may be a partition. Finding that out a neighbour at a time would take minutes.
                self._roll_call.update(self._membership.live)
        self._dial(now)
        return self.flush(now)

    def link_up(self, link: int, dialed: str | None, now: float) -> list[Effect]:
        if dialed:
            self._dials.pop(dialed, None)
        if self._left:
            return [Close(link, "leaving")]
        self._links[link] = Link(link, dialed, opened=now, needed=now, heard=self._awake)
        return [Send(link, Hello(self._membership.own_standing(now), self._directory.clock))]

    def dial_failed(self, addr: str, refused: bool, now: float) -> list[Effect]:
        expected = self._dials.pop(addr, None)
        if refused and expected and addr not in self._best:
            self._bury(expected, now)
        return self.flush(now)

    def link_down(self, link: int, now: float) -> list[Effect]:
        if link in self._links:
            self._drop(self._links[link], now)
        return self.flush(now)

    def receive(self, link: int, message: Message, now: float) -> list[Effect]:
        if source := self._links.get(link):
            source.heard, source.missed = self._awake, 0
            if source.peer:
                self._handle(source, source.peer, message, now)
            elif isinstance(message, Hello):
                self._greet(source, message, now)
            else:
                raise PeerFault("did not begin with a hello")
        return self.flush(now)

    def writable(self, link: int, now: float) -> list[Effect]:
        piece = self._links[link].repair.next_piece() if link in self._links else None
        return [Send(link, piece)] if piece else []

    def flush(self, now: float) -> list[Effect]:
        """Spread what is new here. Of a very long outbox, later inputs take the rest."""
        if self._membership.news:
            self._announce(now)
        if self._directory.outbox:
            self._emit()
        effects, self._effects = self._effects, []
        return effects

    def add_peer(self, addr: str, now: float) -> list[Effect]:
        self._membership.readmit(self.me.addr, now)
        self._membership.readmit(addr, now)
        if addr not in self._membership.live:
            self._invited.add(addr)
        if addr not in self._dialing.added:
            self._dialing.added.append(addr)
        self._dialing.hurry(addr)
        return self._redirect(now)

    def remove_peer(self, addr: str, now: float) -> list[Effect]:
        self._membership.remove(addr, now)
        self._invited.discard(addr)
        self._dialing.forget(addr)
        if addr in self._dialing.added:
            self._dialing.added.remove(addr)
        # A removed seed is still asked now and then, since it may know nobody once restarted.
        if addr in self._dialing.seeds and not self._membership.is_removed(addr):
            self._dialing.seeds.remove(addr)
        return self._redirect(now)

    def set_seeds(self, seeds: list[str], now: float) -> list[Effect]:
        self._dialing.seeds = list(seeds)
        return self._redirect(now)

    def leave(self, now: float) -> list[Effect]:
        """Say goodbye. The links stay until the next tick, so that it can be written."""
        while self._directory.outbox:
            self._emit()
        self._left = True
        self._membership.leave(now)
        return self.flush(now)

    # Messages

    def _greet(self, link: Link, hello: Hello, now: float) -> None:
        peer = hello.sender.member
        if link.dialed:
            self._dialing.reached(link.dialed, peer.addr)
        if peer.addr == self.me.addr:
            if peer.key != self.me.key:
                raise PeerFault("claims this node's own address; give each node its own")
            if link.dialed:  # the other end must stay until this one has learnt whom it reached
                self._close(link, "dialled itself", now)
            return
        self._membership.merge([hello.sender], now)
        if link.dialed in self._invited:
            self._invited.discard(link.dialed)
            self._membership.readmit(peer.addr, now)
        self._roll_call.discard(peer.addr)
        self._directory.catch_up(hello.clock, now)
        link.peer = peer
        self._tell(link, self._membership.standings(now))
        self._beat(link, now)
        self._review(now)

    def _handle(self, link: Link, peer: Member, message: Message, now: float) -> None:
        if peer.addr in self._watched and self._best.get(peer.addr) is link:
            self._watched[peer.addr] = self._awake
        trusted = self._trusts(peer)
        match message:
            case Heartbeat() if trusted:
                if message.roster != self._membership.digest:
                    self._tell(link, self._membership.standings(now))
                link.repair.compare(self._digests(), message.digests, now)
                self._fetch(link)
            case Event() if trusted:
                if not self._seen.admit(message):
                    self.counters.duplicates += 1
                    return
                self.counters.events_applied += 1
                self._forward(message, but=link)
                self._directory.merge(message.facts, now)
            case Roster(standings):
                if self._membership.is_removed(peer.addr):  # it has no say about others
                    standings = [s for s in standings if s.member.addr == peer.addr]
                self._membership.merge(standings, now)
            case Want(number):
                link.repair.answer(self._directory.part(number, now) if trusted else [])
                self._effects += self.writable(link.id, now)
            case Part():
                self._take(link, message, now)
            case Hello():
                raise PeerFault("said hello twice")

    def _take(self, link: Link, part: Part, now: float) -> None:
        if not link.repair.fetching:
            raise PeerFault("sent a part that was not asked for")
        version = self._directory.version
        self._directory.merge(part.facts, now)
        if self._directory.version != version:  # the others need this too, and soon
            for other in self._best.values():
                self._beat(other, now)
        if part.last:
            link.repair.fetching = False
            self._fetch(link)

    def _fetch(self, link: Link) -> None:
        if link.repair.wanted and not link.repair.fetching and self._is_edge(link):
            number = min(link.repair.wanted)
            # One copy is likely to be enough. If not, the digests will say so again.
            for other in self._links.values():
                other.repair.wanted.discard(number)
            link.repair.fetching = True
            self.counters.syncs += 1
            self._effects.append(Send(link.id, Want(number)))

    def _emit(self) -> None:
        outbox, me = self._directory.outbox, self.me
        for facts in batches(outbox[:FACTS_PER_FLUSH]):
            self._seq += 1
            event = Event(me.addr, self._first_incarnation, me.key, self._seq, facts)
            self._seen.admit(event)
            self._forward(event)
        del outbox[:FACTS_PER_FLUSH]

    def _forward(self, event: Event, but: Link | None = None) -> None:
        for link in self._links.values():
            if link is not but and link.peer and self._trusts(link.peer):
                self._effects.append(Send(link.id, event))

    def _announce(self, now: float) -> None:
        news, self._membership.news = self._membership.news, {}
        for addr, entry in news.items():
            if entry.state is State.ALIVE:
                self._watched.pop(addr, None)
                self._invited.discard(addr)
                self._dialing.find(addr, now)
            elif entry.state is State.DEAD:
                self._dialing.lose(addr, now)
            else:
                self._dialing.forget(addr)
        standings = [entry.standing(now) for entry in news.values() if entry.worth_telling]
        for link in self._links.values():
            if link.peer:
                self._tell(link, standings)
        self._review(now)
        self._dial(now)

    def _tell(self, link: Link, standings: list[Standing]) -> None:
        self._effects += [Send(link.id, Roster(batch)) for batch in batches(standings)]

    def _beat(self, link: Link, now: float) -> None:
        link.beat = now + HEARTBEAT
        self._effects.append(Send(link.id, Heartbeat(self._membership.digest, self._digests())))

    def _digests(self) -> list[int]:
        digests = self._directory.digests()
        return digests[:1] if self._directory.pins.purging else digests

    def _trusts(self, peer: Member) -> bool:
        return not (self._membership.out or self._membership.is_removed(peer.addr))

    # Links

    def _tend(self, link: Link, now: float) -> None:
        silence = self._awake - link.heard
        if link.peer and silence > (link.missed + 2) * HEARTBEAT:
            link.missed += 1
            self.counters.missed_heartbeats += 1
        if not link.peer or self._is_edge(link):
            link.needed = now
        if self._left:
            self._close(link, "leaving", now)
        elif silence > CLOSE_AFTER:
            self._close(link, "silent", now)
        elif link.dialed and now - link.needed > LINGER:  # only who opened a link retires it
            self._close(link, "not needed", now)
        elif link.peer and now >= link.beat:
            self._beat(link, now)

    def _is_edge(self, link: Link) -> bool:
        best, membership = self._best, self._membership
        return link is best.get(membership.left or "") or link is best.get(membership.right or "")

    def _close(self, link: Link, reason: str, now: float) -> None:
        self._effects.append(Close(link.id, reason))
        self._drop(link, now)

    def _drop(self, link: Link, now: float) -> None:
        if link.peer and self._is_edge(link) and now - link.opened > HEARTBEAT:
            self._dialing.hurry(link.peer.addr)
        del self._links[link.id]
        self._review(now)
        self._dial(now)

    def _bury(self, member: Member, now: float) -> bool:
        buried = self._membership.bury(member, now)
        self.counters.deaths_declared += buried
        return buried

    def _redirect(self, now: float) -> list[Effect]:
        self._review(now)
        self._dial(now)
        return self.flush(now)

    def _review(self, now: float) -> None:
        """Work out all that follows from the members and the links."""
        live, me = self._membership.live, self.me.addr
        self._directory.set_alive(member.key for member in live.values())
        self._best = {}
        for link in self._links.values():
            peer = link.peer
            if peer and peer.addr in live and live[peer.addr].key == peer.key:
                # When two dial each other, both prefer the link that the same one of them opened.
                rival = self._best.get(peer.addr)
                preferred = bool(link.dialed) == (me < peer.addr)
                if not rival or (preferred and bool(rival.dialed) != bool(link.dialed)):
                    self._best[peer.addr] = link
        self._roll_call = (self._roll_call & live.keys()) - self._best.keys() - {me}
        watched = [self._membership.left, self._membership.right, *sorted(self._roll_call)]
        self._watched = {addr: self._watched.get(addr, self._awake) for addr in watched if addr}
        self._dialing.aim([addr for addr in self._watched if addr not in self._best], live, now)

    def _dial(self, now: float) -> None:
        if not self._membership.out:
            for addr in self._dialing.due(self._is_dialed, now):
                self._dials[addr] = self._membership.live.get(addr)
                self._effects.append(Dial(addr))

    def _is_dialed(self, addr: str) -> bool:
        return addr in self._dials or any(link.dialed == addr for link in self._links.values())
