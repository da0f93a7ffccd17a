"""On a large database the migrations take seconds, and the release's nodes work meanwhile."""

import asyncio
import dataclasses
from functools import partial

import asyncpg
import pytest

from keeld.db.pool import Pool, open_bridge
from keeld.db.schema import migrate
from keeld.db.statements import MIGRATIONS
from tests.support.load import Load
from tests.support.postgres import sql
from tests.support.release import VersionedNode, released

pytestmark = pytest.mark.timeout(600)  # it may have to install the release


async def test_slow_migrations_get_their_locks_beside_a_busy_node(database, make_node):
    old = make_node(node_class=VersionedNode, installation=released()).start()
    slow = [
        dataclasses.replace(step, sql=f"{step.sql}; SELECT pg_sleep(0.3)") for step in MIGRATIONS
    ]
    with Load([old]) as load:
        load.progress()
        async with open_bridge():
            await Pool(partial(asyncpg.connect, database), 1, 30).run(
                lambda connection: asyncio.wait_for(migrate(connection, slow), 120)
            )
        load.progress()
    assert sql(database, "SELECT count(*) FROM keeld.migrations") == [[str(len(MIGRATIONS))]]
    load.check()
