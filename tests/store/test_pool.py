import asyncio

import pytest
import trio
import trio_asyncio

from keeld.store.pool import Outage, Pool, open_bridge
from tests.support.proxy import Proxy


async def test_a_cancelled_caller_leaks_no_connection(database):
    async with open_bridge():
        pool = Pool(database, 1, 30)
        [(backend,)] = await pool.fetch("SELECT pg_backend_pid()")
        for _ in range(20):
            with trio.move_on_after(0.001):
                await pool.fetch("SELECT pg_sleep(0.01)")
        assert (await pool.fetch("SELECT pg_backend_pid()"))[0][0] == backend


async def test_a_silent_connection_is_cut_at_its_deadline_and_replaced(cluster, database):
    with Proxy(cluster.port) as proxy:
        async with open_bridge(), trio.open_nursery() as nursery:
            pool = Pool(database.replace(str(cluster.port), str(proxy.port), 1), 1, 30)
            nursery.start_soon(pool.watch)
            await pool.fetch("SELECT 1")
            proxy.stall()
            with pytest.raises(Outage):
                await pool.fetch("SELECT 2", timeout=0.1)
            assert (await pool.fetch("SELECT 3"))[0][0] == 3

            proxy.stall()  # nor does one keep the bridge from closing
            with trio.move_on_after(0.05):
                await pool.fetch("SELECT 4")
            nursery.cancel_scope.cancel()


async def test_a_failing_asyncio_callback_does_not_end_the_bridge(caplog):
    async with open_bridge():
        trio_asyncio.current_loop.get().call_soon(lambda: 1 / 0)
        assert await trio_asyncio.aio_as_trio(asyncio.sleep)(0.01, "alive") == "alive"
    assert "ZeroDivisionError" in caplog.text


async def test_a_future_that_a_broken_connection_left_behind_is_no_error(caplog):
    async with open_bridge():
        for error in (ConnectionResetError(), ZeroDivisionError()):
            trio_asyncio.current_loop.get().create_future().set_exception(error)
    assert "ZeroDivisionError" in caplog.text
    assert "ConnectionResetError" not in caplog.text
