"""Finding a session's wait reads a few rows, however many waits are open."""

import pytest

from keeld.db.statements import CODE_SCHEMA, SQL
from keeld.tenants.store import DEFAULT_TENANT
from tests.support.kernel import new_session, open_kernels
from tests.support.postgres import sql

ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
END_WAIT = (
    f"SELECT {CODE_SCHEMA}.end_wait(s, '7', 'cancelled') FROM keeld.sessions s WHERE sid = $1"
)


def open_waits(database, sid):
    sql(
        database,
        f"""INSERT INTO keeld.decisions (id, tenant, sid, request_id, deadline, question)
        SELECT gen_random_uuid(), '{DEFAULT_TENANT}', {sid}, n, now() + '1 day', '{{"n":1}}'
        FROM generate_series(1, 2000) n;
        INSERT INTO keeld.waits (sid, key, run_id, deadline, tool_call, worker)
        SELECT {sid}, n, gen_random_uuid(), now() + '1 day', '{{}}', 'shop'
        FROM generate_series(1, 2000) n""",
    )


@pytest.mark.parametrize("is_analysed", [False, True])
@pytest.mark.parametrize("asked", ["to end a wait", "for another session's calls"])
async def test_plans_made_while_no_wait_was_open_stay_cheap(database, asked, is_analysed):
    async with open_kernels(database) as [kernel]:
        crowded, other = await new_session(kernel), await new_session(kernel)
        query = (
            (END_WAIT, crowded.sid)
            if asked == "to end a wait"
            else (SQL["pending_tool_calls"], [other.sid])
        )
        if is_analysed:  # as on a quiet day: many waits, and all of them ended
            open_waits(database, (await new_session(kernel)).sid)
            for table in ("keeld.waits", "keeld.decisions"):
                sql(database, f"UPDATE {table} SET status = 'answered'")
                sql(database, f"VACUUM FULL ANALYZE {table}")

        async def count_rows(connection):
            if asked == "to end a wait":  # as in a group commit
                await connection.execute("SET keeld.settings = '{}'; SET enable_seqscan = off")
            for _ in range(8):  # PostgreSQL settles on a cached plan after five runs
                await connection.fetch(*query)
            open_waits(database, crowded.sid)
            async with connection.transaction():
                before = await connection.fetchval(ROWS_READ)
                await connection.fetch(*query)
                return await connection.fetchval(ROWS_READ) - before

        assert await kernel.database.writing.run(count_rows) < 20
