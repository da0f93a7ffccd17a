"""The built-in tools, which wait, and the task that ends waits whose time is up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from uuid import UUID

import trio

from keeld.agent.tools.tool import Tool
from keeld.config.live import Generation
from keeld.errors import surviving
from keeld.store.store import Store

SWEEP_INTERVAL = 0.5
SWEEP_BATCH = 100


@dataclass(frozen=True)
class BuiltIns:
    offered: Sequence[Tool]

    async def tools(
        self, generation: Generation, tenant: UUID, wanted: Callable[[str], bool]
    ) -> Sequence[Tool]:
        return self.offered


async def sweep(
    store: Store, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
) -> None:
    """Every node does this. The first to reach a row decides it."""

    async def expire(sid: int, decision: UUID | None) -> None:
        with surviving("ending a wait"):
            session = await store.sessions.by_sid(sid)
            if decision:
                await store.decisions.decide(session, decision, None)
            else:
                await store.commits.apply("nudge", session)

    task_status.started()
    while True:
        with surviving("looking for overdue decisions"):
            overdue = await store.decisions.overdue(SWEEP_BATCH)
            async with trio.open_nursery() as nursery:
                for each in overdue:
                    nursery.start_soon(expire, *each)
        await trio.sleep(SWEEP_INTERVAL)
