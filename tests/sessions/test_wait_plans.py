"""Finding a session's wait reads a few rows, however many waits are open."""

import pytest

from keeld.db.statements import CODE_SCHEMA, SQL
from tests.support.kernel import new_session, open_kernels
from tests.support.postgres import sql
from tests.support.waits import insert_decisions, insert_subagents, insert_worker_waits

ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
CROWDED_SESSIONS_CALLS = [
    "end_wait(s, '7', 'cancelled')",
    "op_answer(NULL, s, jsonb_build_object('id', gen_random_uuid()))",
    """op_take_for_worker(NULL, s, '{"key": "unknown"}')""",
]
OTHER_SESSIONS_CALLS = [
    "cancel_waits(s, NULL)",
    "cancel_waits(s, gen_random_uuid())",
    "is_in_use(ARRAY[sid], now())",
    """on_run_end_subagents(s, '{"result": "1", "verdict": "done"}')""",
    """op_spawn(NULL, s, '{"epoch": null, "key": "new", "max_children": 0}')""",
    "op_erase(NULL, s, '{}')",
]


def open_waits(database, session):
    for insert in (insert_decisions, insert_worker_waits, insert_subagents):
        insert(database, session.id, 2000)


def in_session(call, session):
    query = f"SELECT {CODE_SCHEMA}.{call} FROM keeld.sessions s WHERE sid = $1"
    return query, session.sid


async def count_rows(connection, query):
    transaction = connection.transaction()
    await transaction.start()
    before = await connection.fetchval(ROWS_READ)
    await connection.fetch(*query)
    read = await connection.fetchval(ROWS_READ) - before
    await transaction.rollback()
    return read


@pytest.mark.parametrize("is_analysed", [False, True])
@pytest.mark.parametrize("is_group_commit", [False, True])
async def test_plans_made_while_no_wait_was_open_stay_cheap(database, is_group_commit, is_analysed):
    async with open_kernels(database) as [kernel]:
        crowded, other = await new_session(kernel), await new_session(kernel)
        sql(database, f"UPDATE keeld.sessions SET status = 'waiting' WHERE sid = {crowded.sid}")
        queries = [
            (SQL["pending_tool_calls"], [other.sid]),
            (SQL["overdue_waits"], 100),
            (SQL["runs_for_worker"], "another worker", ["agent"], 10),
        ]
        if is_group_commit:
            queries = [in_session(call, crowded) for call in CROWDED_SESSIONS_CALLS]
            queries += [in_session(call, other) for call in OTHER_SESSIONS_CALLS]
        if is_analysed:  # as on a quiet day: many waits, and all of them ended
            open_waits(database, await new_session(kernel))
            for table in ("keeld.waits", "keeld.decisions", "keeld.subagents"):
                sql(database, f"UPDATE {table} SET status = 'answered'")
                sql(database, f"VACUUM FULL ANALYZE {table}")

        async def find_costly(connection):
            if is_group_commit:
                await connection.execute("SET keeld.settings = '{}'; SET enable_seqscan = off")
            for query in queries * 8:  # PostgreSQL settles on a cached plan after five runs
                await count_rows(connection, query)
            open_waits(database, crowded)
            return {q[0]: n for q in queries if (n := await count_rows(connection, q)) >= 20}

        costly = await kernel.database.writing.run(find_costly)
    assert not costly, f"rows read: {costly}"
