"""Brings a database up to this release, or says why it cannot be used."""

import logging
from collections.abc import Sequence

from keeld.errors import StartupError
from keeld.store.pool import Connection
from keeld.store.statements import CODE, CODE_SCHEMA, MIGRATIONS, SQL, Migration

log = logging.getLogger(__name__)


async def migrate(connection: Connection, migrations: Sequence[Migration] = MIGRATIONS) -> None:
    """All or nothing, and one node at a time. Runs on the asyncio side."""
    [(release, encoding, durable)] = await connection.fetch(SQL["server_settings"])
    if release < 150000:
        raise StartupError(f"PostgreSQL {release // 10000} is too old; keeld needs 15 or newer")
    if encoding != "UTF8":
        raise StartupError(f"the database's encoding is {encoding}; create it with ENCODING 'UTF8'")
    if not durable:
        log.warning("fsync or synchronous_commit is off: a crash can lose acknowledged inputs")

    async with connection.transaction():
        # A node that freezes in here must not keep the others from starting.
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        await connection.execute(SQL["lock_schema"])
        if not await connection.fetchval(SQL["has_ledger"]):
            await connection.execute(SQL["create_ledger"])
        [(version, needed)] = await connection.fetch(SQL["read_ledger"])
        if needed > migrations[-1].version:
            raise StartupError(too_new(needed, migrations[-1].version))
        for step in migrations[version:]:
            log.info("migrating the database", extra={"version": step.version})
            await connection.execute(step.sql)
            await connection.execute(
                SQL["record_migration"], step.version, step.name, step.compatible_with
            )
        if not await connection.fetchval(SQL["has_code"], CODE_SCHEMA):
            await connection.execute(CODE)


def too_new(needed: int, known: int) -> str:
    return (
        f"the database needs a keeld that knows schema version {needed}, and this one knows "
        f"only {known}; upgrade keeld, or restore a backup from before the upgrade"
    )
