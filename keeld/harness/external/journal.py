"""A host's writes. What piles up while one commit is under way goes into the next."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from uuid import UUID

import msgspec
import trio

from keeld.events import ExternalEvent
from keeld.store.external import External, Hold
from keeld.store.pool import through_outages

# Past these, the agent waits for the database.
MAX_PENDING_EVENTS = 500
MAX_PENDING_BYTES = 1 << 20


class Journal:
    """`lease` is cancelled before the database would give the session to another."""

    def __init__(self, store: External, hold: Hold) -> None:
        self._store = store
        self._hold = hold
        self._pending: list[ExternalEvent] = []
        self._size = 0
        self._step = 0
        self._unconfirmed: deque[Callable[[], Awaitable[float | None]]] = deque()
        self._writing = trio.StrictFIFOLock()
        self._due = trio.Event()
        self.lease = trio.CancelScope()
        self.reference = ""

    async def add(self, turn: UUID | None, type: str, data: object) -> None:
        encoded = msgspec.json.encode(data)
        self._pending.append(self._event(turn, type, msgspec.Raw(encoded)))
        self._size += len(encoded)
        self._due.set()
        if len(self._pending) >= MAX_PENDING_EVENTS or self._size >= MAX_PENDING_BYTES:
            await self.write()

    async def finish(self, turn: UUID, ending: dict[str, object]) -> None:
        event = self._event(turn, "turn.finished", ending | {"delivered": True})
        await self.write(finished=msgspec.json.encode(event).decode())

    async def write(self, **change: object) -> None:
        """Commit what is pending, and then `change`; see `op_external_write`.

        If this is cancelled, the next write sends it again first, so that the log has no hole.
        """
        events, self._pending, self._size = self._pending, [], 0
        self._step += 1
        write = partial(self._store.write, self._hold, self._step, events, change)
        self._unconfirmed.append(write)
        async with self._writing:
            while write in self._unconfirmed:
                if expires := await through_outages(self._unconfirmed[0]):
                    self.lease.deadline = expires
                self._unconfirmed.popleft()

    async def keep(self) -> None:
        """Write events as they come, and renew the lease when there are none."""
        while True:
            with trio.move_on_after(max(0, self.lease.deadline - trio.current_time()) / 4):
                await self._due.wait()
            self._due = trio.Event()
            await self.write()

    def _event(self, turn: UUID | None, type: str, data: object) -> ExternalEvent:
        backend = self._hold.session.backend
        return ExternalEvent(backend, self.reference, "receive", turn, type, data)
