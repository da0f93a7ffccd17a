"""Hands committed events, and pieces of replies, to this node's subscribers.

Events committed here arrive from memory. Anything else is only word that a log has grown, and the
subscriber reads the rest itself. So a subscriber that falls behind can always drop its queue.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import trio

from keeld.errors import Busy, Unavailable
from keeld.events import AssistantMessage, Event, Partial, PartialType, RunFinished
from keeld.net.limits import room_for_streams
from keeld.store.logs import Logs
from keeld.store.model import NoSuchSession, Session

MAX_QUEUED_BYTES = 256 << 10  # for each subscriber
OUTAGE_PAUSE = 0.5
_ENDS_A_REPLY = (AssistantMessage.KIND, RunFinished.KIND)


@dataclass(slots=True)
class _Piece:
    after: int  # the last event that its writer had seen
    type: PartialType
    deltas: list[str]


class Subscription:
    def __init__(
        self, logs: Logs, session: Session, after: int, is_stream: bool, partials: bool
    ) -> None:
        self._logs = logs
        self.session = session
        self.is_stream = is_stream  # and not a request that waits for its run
        self.partials = partials
        self.cursor = after  # the last event handed out
        self.head = after  # the last event known to exist
        self.closed = False
        self.may_be_parked = False
        self.is_silent = False  # for so long that a heartbeat is due
        self._gone = False
        self._replied = 0  # pieces from before this event are out of date
        self._events: deque[Event] = deque()
        self._pieces: deque[_Piece] = deque()
        self._overflowed: int | None = None
        self._size = 0
        self._wake = trio.Event()

    async def catch_up(self) -> None:
        """Learn where the log ends. Raises `NoSuchSession`."""
        page = await self._logs.read(self.session.sid, self.cursor)
        self.head = max(self.head, page.last_seq)
        if page.events:
            self._events = deque(
                [*page.events, *(e for e in self._events if e.seq > page.events[-1].seq)]
            )
            self._wake.set()

    async def wait(self) -> None:
        """Until `take` may have something, the run parks, a heartbeat is due, or it is closed."""
        await self._wake.wait()

    async def take(self) -> list[Event | Partial]:
        """What is new, in order and with no gap. It may be nothing, as during an outage."""
        if self._gone:
            raise NoSuchSession
        while self._events and self._events[0].seq <= self.cursor:
            self._events.popleft()
        if self.head > self.cursor and not self._has_next():
            try:
                await self.catch_up()
            except Unavailable:
                await trio.sleep(0 if self.closed else OUTAGE_PAUSE)
        items: list[Event | Partial] = []
        while True:
            if self._pieces and self._pieces[0].after <= self.cursor:
                piece = self._pieces.popleft()
                if piece.after >= self._replied:
                    items.append(Partial(piece.type, "".join(piece.deltas)))
            elif self._has_next():
                event = self._events.popleft()
                self.cursor = event.seq
                if event.kind in _ENDS_A_REPLY:
                    self._replied = event.seq
                items.append(event)
            else:
                break
        self._size = 0
        if self.head <= self.cursor and not self.closed:
            self._wake = trio.Event()
        return items

    def start_at(self, seq: int) -> None:
        """Skip to just after `seq`. A subscription is opened before the commit that tells it."""
        self.cursor, self.head = seq, max(self.head, seq)

    def _has_next(self) -> bool:
        return bool(self._events) and self._events[0].seq == self.cursor + 1

    def add_events(self, events: list[Event]) -> None:
        if self._size < MAX_QUEUED_BYTES and events[0].seq > self.head:
            self._events.extend(events)
            self._size += sum(len(event.payload) for event in events)
        self.advance(events[-1].seq)

    def add_partial(self, after: int, partial: Partial) -> None:
        if after == self._overflowed and partial.type != "reset":
            return  # the rest of a reply whose start was dropped
        self._overflowed = None
        self._size += len(partial.delta) + 8
        if self._size > MAX_QUEUED_BYTES:
            self._pieces = deque([_Piece(after, "reset", [])])
            self._overflowed = after
        elif self._pieces and (self._pieces[-1].after, self._pieces[-1].type) == (
            after,
            partial.type,
        ):
            self._pieces[-1].deltas.append(partial.delta)
        else:
            self._pieces.append(_Piece(after, partial.type, [partial.delta]))
        self.head = max(self.head, after)
        self._wake.set()

    def advance(self, seq: int | None) -> None:
        """The log has reached `seq`; None means that it was deleted."""
        if seq is None:
            self._gone = True
            self._wake.set()
        elif seq > self.head:
            self.head = seq
            self._wake.set()

    def note_parked(self) -> None:
        self.may_be_parked = True
        self._wake.set()

    def note_silence(self) -> None:
        self.is_silent = True
        self._wake.set()

    def close(self) -> None:
        """Ask the reader to finish what there is and come back later."""
        self.closed = True
        self._wake.set()


class Relay(Protocol):
    """Carries pieces of replies between nodes. The director has it."""

    def watch(self, sid: int) -> None: ...

    def unwatch(self, sid: int) -> None: ...

    async def ready(self) -> None: ...

    def publish(self, sid: int, after: int, partial: Partial) -> None: ...


class Feed:
    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._subscribers: dict[int, list[Subscription]] = {}
        self._sent_at = OrderedDict[Subscription, float]()  # the longest silence first
        self.count = 0
        self.relay: Relay | None = None

    def __iter__(self) -> Iterator[Subscription]:
        return (each for group in self._subscribers.values() for each in group)

    def admit(self, most: int) -> None:
        if self.count >= min(most, room_for_streams()):
            raise Busy("this node has too many open streams and waiting requests", retry_after=1)

    @contextmanager
    def subscribe(
        self, session: Session, after: int, *, is_stream: bool = False, partials: bool = False
    ) -> Iterator[Subscription]:
        subscription = Subscription(self._logs, session, after, is_stream, partials)
        group = self._subscribers.setdefault(session.sid, [])
        if partials and self.relay and not any(each.partials for each in group):
            self.relay.watch(session.sid)
        group.append(subscription)
        self.count += 1
        try:
            yield subscription
        finally:
            self.count -= 1
            self._sent_at.pop(subscription, None)
            group.remove(subscription)
            if partials and self.relay and not any(each.partials for each in group):
                self.relay.unwatch(session.sid)
            if not group:
                del self._subscribers[session.sid]

    def publish(self, sid: int, events: list[Event]) -> None:
        for subscription in self._subscribers.get(sid, ()):
            subscription.add_events(events)

    def publish_partial(self, sid: int, after: int, partial: Partial) -> None:
        self.deliver_partial(sid, after, partial)
        if self.relay:
            self.relay.publish(sid, after, partial)

    def deliver_partial(self, sid: int, after: int, partial: Partial) -> None:
        for subscription in self._subscribers.get(sid, ()):
            if subscription.partials:
                subscription.add_partial(after, partial)

    def advance(self, sid: int, seq: int | None) -> None:
        for subscription in self._subscribers.get(sid, ()):
            subscription.advance(seq)

    def note_parked(self, sid: int) -> None:
        for subscription in self._subscribers.get(sid, ()):
            if not subscription.is_stream:
                subscription.note_parked()

    def note_sent(self, stream: Subscription) -> None:
        stream.is_silent = False
        self._sent_at[stream] = trio.current_time()
        self._sent_at.move_to_end(stream)

    async def time_silences(self, heartbeat: Callable[[], float]) -> None:
        """Wake each stream when its heartbeat is due. A deadline on each wait would cost more."""
        while True:
            await trio.sleep(min(heartbeat() / 4, 0.25))
            long_ago = trio.current_time() - heartbeat()
            while self._sent_at and next(iter(self._sent_at.values())) <= long_ago:
                self._sent_at.popitem(last=False)[0].note_silence()

    async def poll(self) -> None:
        """Ask the database about every watched log, in case word of an event was lost."""
        known = {sid: min(s.head for s in group) for sid, group in self._subscribers.items()}
        if known:
            for sid, seq in (await self._logs.advanced(known)).items():
                self.advance(sid, seq)
