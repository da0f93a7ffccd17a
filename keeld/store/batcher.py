"""Whatever queues up while one statement runs goes into the next. An idle node adds no delay."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import trio

from keeld.errors import Unavailable

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(slots=True)
class _Ticket(Generic[Item, Result]):
    item: Item
    size: int
    done: trio.Event = field(default_factory=trio.Event)
    result: Result | Exception = field(init=False)

    def finish(self, result: Result | Exception) -> None:
        self.result = result
        self.done.set()


class Batcher(Generic[Item, Result]):
    def __init__(
        self, perform: Callable[[list[Item]], Awaitable[list[Result]]], *, items: int, size: int
    ) -> None:
        self._perform = perform
        self._max_items = items
        self._max_size = size
        self._queue: deque[_Ticket[Item, Result]] = deque()
        self._wake = trio.Event()
        self._last: trio.Event | None = None
        self.queued_size = 0
        self.batches = 0
        self.items = 0

    def __len__(self) -> int:
        return len(self._queue)

    async def submit(self, item: Item, size: int = 0) -> Result:
        """The item is carried out even if its caller is cancelled meanwhile."""
        ticket: _Ticket[Item, Result] = _Ticket(item, size)
        self._queue.append(ticket)
        self._last = ticket.done
        self.queued_size += size
        self._wake.set()
        await ticket.done.wait()
        if isinstance(ticket.result, Exception):
            raise ticket.result
        return ticket.result

    async def flush(self) -> None:
        """Wait until all that was submitted so far has been carried out, or has failed."""
        if self._last is not None:
            await self._last.wait()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            while self._queue:
                await self._send(self._take())
            self._wake = trio.Event()

    def _take(self) -> list[_Ticket[Item, Result]]:
        batch: list[_Ticket[Item, Result]] = []
        size = 0
        while self._queue and len(batch) < self._max_items and size < self._max_size:
            batch.append(self._queue.popleft())
            size += batch[-1].size
        self.queued_size -= size
        return batch

    async def _send(self, batch: list[_Ticket[Item, Result]]) -> None:
        try:
            results = await self._perform([ticket.item for ticket in batch])
        except Unavailable as outage:
            # Those behind would each wait out a timeout of their own to learn the same.
            while batch:
                for ticket in batch:
                    ticket.finish(Unavailable(str(outage), retry_after=outage.retry_after))
                batch = self._take()
        except Exception as error:
            # The statement was rolled back. Halve it until the bad item fails alone.
            if len(batch) == 1:
                batch[0].finish(error)
            else:
                await self._send(batch[: len(batch) // 2])
                await self._send(batch[len(batch) // 2 :])
        else:
            self.batches += 1
            self.items += len(batch)
            for ticket, result in zip(batch, results, strict=True):
                ticket.finish(result)
