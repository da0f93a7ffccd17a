"""Waiting for a place at a provider whose `max_concurrency` all nodes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from keeld.errors import surviving
from keeld.store.commits import Commits
from keeld.store.model import Lease
from keeld.store.pool import Pool, through_outages
from keeld.store.statements import SQL

POLL_INTERVAL = 0.02  # only while someone waits
DOUBT_INTERVAL = 1.0


@dataclass(eq=False)
class _Waiter:
    line: tuple[str, int]
    sid: int
    admitted: trio.Event = field(default_factory=trio.Event)


class Lines:
    def __init__(self, pool: Pool, commits: Commits) -> None:
        self._pool = pool
        self._commits = commits
        self._waiters: set[_Waiter] = set()
        self._wanted = trio.Event()

    async def enter(
        self, lease: Lease, provider: str, most: int, give_up: Callable[[], bool]
    ) -> bool:
        """First come, first served. The attempt's next write gives the place up."""
        place = {"epoch": lease.epoch, "provider": provider, "most": most}
        outcome = await through_outages(
            partial(self._commits.apply, "line_up", lease.session, (), **place)
        )
        outcome.check()
        if outcome.status == "admitted":
            return True
        self._waiters.add(waiter := _Waiter((provider, most), lease.session.sid))
        self._wanted.set()
        try:
            while not give_up():
                with trio.move_on_after(DOUBT_INTERVAL):
                    await waiter.admitted.wait()
                    return True
            return False
        finally:
            self._waiters.remove(waiter)

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            while waiters := list(self._waiters):  # a later one may not be in the answer's line yet
                with surviving("watching a provider's line"):
                    for line in {waiter.line for waiter in waiters}:
                        front = {
                            row[0] for row in await self._pool.fetch(SQL["front_of_line"], *line)
                        }
                        for waiter in waiters:
                            if waiter.line == line and waiter.sid in front:
                                waiter.admitted.set()
                await trio.sleep(POLL_INTERVAL)
            self._wanted = trio.Event()
