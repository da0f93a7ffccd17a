"""Reads pages of session logs, many sessions to a statement."""

from dataclasses import dataclass

from msgspec import Raw

from keeld.events import Event
from keeld.store.batcher import Batcher
from keeld.store.model import NoSuchSession
from keeld.store.pool import Pool
from keeld.store.statements import SQL

PAGE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Page:
    events: list[Event]
    last_seq: int  # of the whole log


class Logs:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.batcher = Batcher(self._read, items=64, size=1)

    async def read(self, sid: int, after: int, limit: int = 1000) -> Page:
        """The page ends early once it holds `PAGE_BYTES`."""
        page = await self.batcher.submit((sid, after, limit))
        if page is None:
            raise NoSuchSession
        return page

    async def _read(self, wanted: list[tuple[int, int, int]]) -> list[Page | None]:
        rows = await self._pool.fetch(SQL["read_logs"], *zip(*wanted, strict=True), PAGE_BYTES)
        pages: dict[int, Page] = {}
        for number, last_seq, seq, kind, payload, at, run_id in rows:
            if number not in pages:
                pages[number] = Page([], last_seq)
            if seq is not None:
                pages[number].events.append(Event(seq, kind, Raw(payload.encode()), at, run_id))
        return [pages.get(number + 1) for number in range(len(wanted))]

    async def advanced(self, known: dict[int, int]) -> dict[int, int | None]:
        """The last seq of each log that has grown past the known one; None if it is deleted."""
        rows = await self._pool.fetch(SQL["advanced_logs"], list(known), list(known.values()))
        return {row[0]: row[1] for row in rows}
