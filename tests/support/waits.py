"""Many open waits, put straight into the tables, since opening each by itself would be slow."""

from tests.support.postgres import sql


def _insert(database, session_id, count, table, values):
    rows = f"keeld.sessions, generate_series(1, {count}) n WHERE id = '{session_id}'"
    sql(database, f"INSERT INTO keeld.{table} SELECT {values} FROM {rows}")


def insert_decisions(database, session_id, count):
    table = "decisions (id, tenant, sid, request_id, deadline, question)"
    values = """gen_random_uuid(), tenant, sid, n, now() + '1 day', '{"n":1}'"""
    _insert(database, session_id, count, table, values)


def insert_worker_waits(database, session_id, count):
    table = "waits (sid, key, run_id, deadline, tool_call, worker)"
    values = "sid, n, gen_random_uuid(), now() + '1 day', '{}', 'shop'"
    _insert(database, session_id, count, table, values)


def insert_subagents(database, session_id, count):
    table = "subagents (sid, tenant, parent, key, task, deadline)"
    values = "sid * 1000000 + n, tenant, sid, n, 'null', now() + '1 day'"
    _insert(database, session_id, count, table, values)
