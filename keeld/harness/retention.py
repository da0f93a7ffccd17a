"""Erases sessions that have lain unused for too long, and purges what erased ones leave behind."""

import random
from contextlib import aclosing
from dataclasses import dataclass

import trio

from keeld.config.live import Live
from keeld.errors import surviving
from keeld.metrics import counter
from keeld.store.erasure import Erasure
from keeld.store.model import Session

EXPIRY_INTERVAL = 60.0
PURGE_INTERVAL = 10.0  # for what a node that died has left
PAUSE = 0.05  # between batches, which leaves the database to the runs


@dataclass(frozen=True)
class RetentionStatistics:
    expired: int = counter("Sessions erased for their age, each with its descendants")
    purged_rows: int = counter("Rows of erased sessions that were deleted in the background")


class Retention:
    """Every node does this. The first to reach a row deletes it."""

    def __init__(self, erasure: Erasure, live: Live) -> None:
        self._erasure = erasure
        self._live = live
        self._expired = 0
        self._purged = 0

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_purging)
            task_status.started()
            while True:
                generation = self._live.generation
                # A period that was set by mistake must stop erasing as soon as it is taken back.
                async with trio.open_nursery() as in_force:
                    if period := generation.config.retention.sessions_ms:
                        in_force.start_soon(self._keep_expiring, period)
                    await generation.superseded.wait()
                    in_force.cancel_scope.cancel()

    def statistics(self) -> RetentionStatistics:
        return RetentionStatistics(self._expired, self._purged)

    async def _keep_purging(self) -> None:
        while True:
            with surviving("purging erased sessions"):
                while rows := await self._erasure.purge():
                    self._purged += rows
                    await trio.sleep(PAUSE)
            with trio.move_on_after(PURGE_INTERVAL):
                await self._erasure.stirred.wait()

    async def _keep_expiring(self, period_ms: int) -> None:
        while True:
            with surviving("looking for unused sessions"):
                async with aclosing(self._erasure.unused(period_ms)) as pages:
                    async for page in pages:
                        async with trio.open_nursery() as nursery:
                            for session in page:
                                nursery.start_soon(self._expire, session, period_ms)
                        await trio.sleep(PAUSE)
            await trio.sleep(min(EXPIRY_INTERVAL, period_ms / 2000) * random.uniform(0.5, 1))

    async def _expire(self, session: Session, period_ms: int) -> None:
        with surviving("erasing an unused session"):
            if await self._erasure.expire(session, period_ms):
                self._expired += 1
