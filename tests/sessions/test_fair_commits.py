"""No change, and no tenant, holds up the others' commits."""

from functools import partial

import asyncpg
import pytest
import trio

from keeld.db.batcher import LANE_RATIO, Batcher
from keeld.db.pool import Pool
from keeld.errors import Unavailable
from keeld.events import AssistantMessage, Usage
from keeld.sessions.commits import Write
from keeld.tenants.store import DEFAULT_TENANT
from keeld.wire.tenants import TenantDocument
from tests.support.kernel import leased, new_session, open_kernels, submit
from tests.support.postgres import sql
from tests.support.waits import insert_decisions


async def batches_of(*arrivals):
    """What each batch held, when the items arrive together. An item is its lane's name."""
    batches = []

    async def perform(items):
        batches.append("".join(items))
        return items

    batcher = Batcher(perform, items=200, size=1)
    async with trio.open_nursery() as outer:
        outer.start_soon(batcher.run)
        await batcher.submit("", lane=None)
        for items in arrivals:
            async with trio.open_nursery() as nursery:
                for item in items:
                    nursery.start_soon(batcher.submit, item, 0, item)
        outer.cancel_scope.cancel()
    return batches[1:]


async def test_a_short_lane_shares_the_next_batch_with_few_items_of_a_long_lane(autojump_clock):
    batches = await batches_of("n" * 500 + "q")
    assert sorted(batches[0]) == ["n"] * LANE_RATIO + ["q"]
    assert max(map(len, batches[1:])) == LANE_RATIO  # the short lane may be back


async def test_lanes_that_are_alone_or_equally_long_fill_their_batches(autojump_clock):
    assert list(map(len, await batches_of("n" * 400))) == [200, 200]
    assert list(map(len, await batches_of("ab" * 200))) == [200, 200]


async def test_callers_that_keep_coming_back_settle_into_batches_of_even_length(autojump_clock):
    lengths = []

    async def perform(items):
        lengths.append(len(items))
        await trio.sleep(0.1)
        return items

    async def keep_submitting():
        while True:
            await batcher.submit(None)

    batcher = Batcher(perform, items=200, size=1, evens_out=True)
    with trio.move_on_after(1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(batcher.run)
            nursery.start_soon(keep_submitting)
            await trio.sleep(0.05)
            for _ in range(39):
                nursery.start_soon(keep_submitting)
    assert lengths[:5] == [1, 20, 20, 20, 20]


async def test_only_the_lane_that_fills_the_queue_is_turned_away():
    batcher = Batcher(None, items=1, size=1)
    async with trio.open_nursery() as nursery:
        for lane, size in [("many", 0)] * 20 + [("large", 500), ("quiet", 1)]:
            nursery.start_soon(batcher.submit, None, size, lane)
        await trio.testing.wait_all_tasks_blocked()
        full = [
            each for each in ("many", "large", "quiet", "new") if batcher.is_overfull(each, 10, 100)
        ]
        assert full == ["many", "large"]
        nursery.cancel_scope.cancel()


async def test_a_change_that_meets_a_lock_fails_alone(database):
    async def blocked(kernel):
        with pytest.raises(Unavailable, match="locked"):
            await kernel.tenants.configure(DEFAULT_TENANT, TenantDocument())

    async with open_kernels(database) as [kernel]:
        session = await new_session(kernel)
        holder = Pool(partial(asyncpg.connect, database), 1, 30)
        await holder.run(lambda c: c.execute("BEGIN; SELECT FROM keeld.tenants FOR UPDATE"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(blocked, kernel)
            for _ in range(20):
                nursery.start_soon(submit, kernel, session)
        assert (await kernel.logs.read(session.sid, 0)).last_seq == 20


async def test_a_lock_on_usage_holds_up_only_the_write_that_has_usage(database, monkeypatch):
    reply = AssistantMessage(
        role="assistant",
        content=(),
        input_seqs=(1,),
        stop_reason="stop",
        provider="p",
        model="m",
        usage=Usage(3, 4),
    )
    answers = []

    async def noting(change, *rest):
        outcome = await enqueue(change, *rest)
        answers.append((change.arguments["op"], outcome.status))
        return outcome

    async with open_kernels(database) as [kernel]:
        lease, other = await leased(kernel), await new_session(kernel)
        enqueue = kernel.commits.batcher.submit
        monkeypatch.setattr(kernel.commits.batcher, "submit", noting)
        holder = Pool(partial(asyncpg.connect, database), 1, 30)
        await holder.run(lambda c: c.execute("BEGIN; LOCK keeld.usage IN SHARE MODE"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kernel.commits.write, lease, 1, Write([reply]))
            for _ in range(5):
                await submit(kernel, other)
            await holder.run(lambda c: c.execute("ROLLBACK"))
    assert {op for op, status in answers if status == "busy"} == {"write"}
    assert sql(database, "SELECT input, output FROM keeld.usage_hours") == [["3", "4"]]


async def test_a_cancel_closes_many_decisions_in_many_short_commits(database):
    async with open_kernels(database) as [kernel]:
        session = await new_session(kernel)
        await submit(kernel, session)
        insert_decisions(database, session.id, 2050)
        assert (await kernel.commits.apply("cancel", session)).status == "cancelling"
    assert sql(database, "SELECT DISTINCT status FROM keeld.decisions") == [["cancelled"]]
    per_commit = "SELECT count(*) AS n FROM keeld.events GROUP BY xmin::text"
    assert sql(database, f"SELECT sum(n), max(n) FROM ({per_commit}) c") == [["2051", "100"]]
