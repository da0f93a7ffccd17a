"""The store's parts, wired together, and the tasks that keep them going."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar
from uuid import UUID

import asyncpg
import trio

from keeld.config.live import Live
from keeld.errors import Busy, StartupError, Unavailable, surviving
from keeld.metrics import counter, gauge
from keeld.store import schema
from keeld.store.batcher import Batcher
from keeld.store.commits import Commits
from keeld.store.decisions import Decisions
from keeld.store.erasure import Erasure
from keeld.store.external import External
from keeld.store.feed import Feed
from keeld.store.files import Files
from keeld.store.grants import Grants
from keeld.store.keys import Keys
from keeld.store.leases import Leases
from keeld.store.lines import Lines
from keeld.store.logs import Logs
from keeld.store.lookups import Lookups
from keeld.store.model import Identity
from keeld.store.news import MAX_RECONNECT_DELAY, News
from keeld.store.outbox import Outbox, subscriptions
from keeld.store.pool import BAD_URL, Connection, Outage, Pool
from keeld.store.sessions import Sessions
from keeld.store.statements import MIGRATIONS, SQL
from keeld.store.subagents import Subagents
from keeld.store.tenants import Tenants
from keeld.store.triggers import Triggers

log = logging.getLogger(__name__)

T = TypeVar("T")

STARTUP_PATIENCE = 5.0  # how long requests wait for a store that has only just started
MIGRATION_TIMEOUT = 3600.0
DEAF_POLL_INTERVAL = 0.25
MAX_WAITING_READS = 128

# Waiting does not cure these.
_MISCONFIGURED = (
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.InsufficientPrivilegeError,
)


@dataclass(frozen=True)
class StoreStatistics:
    listening: bool = gauge("Whether the node hears of other nodes' commits without polling")
    reconnects: int = counter("Times that the listening connection was lost")
    commits: int = counter("Group commits")
    changes: int = counter("Changes that those commits carried")
    changes_queued: int = gauge("Changes waiting for a commit")


class _Gated(Pool):
    """A pool that does nothing until the schema is in place."""

    def __init__(
        self, url: str, size: int, timeout: float, migrated: trio.Event, prepares: bool
    ) -> None:
        super().__init__(url, size, timeout, prepares=prepares)
        self._migrated = migrated
        self._patient_until = trio.current_time() + STARTUP_PATIENCE

    async def run(
        self, work: Callable[[Connection], Awaitable[T]], timeout: float | None = None
    ) -> T:
        if not self._migrated.is_set():
            with trio.move_on_at(self._patient_until):
                await self._migrated.wait()
            if not self._migrated.is_set():
                raise Outage
        return await super().run(work, timeout)


class Store:
    """Holds `pool_size` connections and one more that listens."""

    def __init__(self, live: Live, me: Identity, url: str) -> None:
        settings = live.config.database
        timeout = settings.timeout_ms / 1000
        self._live = live
        self.me = me
        self.migrated = trio.Event()
        self._poll_now = trio.Event()

        pool = partial(_Gated, url, migrated=self.migrated, prepares=not settings.direct_url)
        writing = pool(1, timeout)
        # A connection that has gone silent must be replaced well within a lease.
        lease_timeout = min(timeout, max(live.config.runs.lease_ms / 4000, 1))
        leasing = pool(1, lease_timeout)
        self._reading = pool(settings.pool_size - 2, timeout)
        self._direct = Pool(settings.direct_url.value if settings.direct_url else url, 1, timeout)
        self._pools = (writing, leasing, self._reading, self._direct)

        self.logs = Logs(self._reading)
        self._lookups = Lookups(self._reading)
        self.feed = Feed(self.logs)
        self.commits = Commits(writing, me, self.feed, self._hear)
        self.sessions = Sessions(self._reading, self.commits, self.logs, self._lookups)
        self.tenants = Tenants(self._reading, self.commits, self._lookups)
        self.keys = Keys(self._reading, self.commits)
        self.decisions = Decisions(self._reading, self.commits)
        self.subagents = Subagents(self._reading, self.commits)
        self.triggers = Triggers(self._reading, self.commits)
        self.lines = Lines(self._reading, self.commits)
        self.grants = Grants(self._reading)
        self.erasure = Erasure(self._reading, self.commits)
        self.outbox = Outbox(self._reading, self.commits)
        self.commits.webhooks = lambda: subscriptions(live.config.webhooks)
        self.files = Files(self._reading, self.shared_secret)
        self.external = External(self._reading, self.commits, self.logs)
        self.leases = Leases(leasing, self.commits, me, self._hear)
        self._checks = Batcher(self._check_for_all, items=100_000, size=1)
        self._news = News(self._direct, me, self._hear)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Starts without waiting for the database; until that answers, calls raise `Outage`."""
        async with trio.open_nursery() as nursery:
            for pool in self._pools:
                nursery.start_soon(pool.watch)
            nursery.start_soon(self.commits.batcher.run)
            nursery.start_soon(self.logs.batcher.run)
            nursery.start_soon(self._lookups.batcher.run)
            nursery.start_soon(self.feed.time_silences, self._heartbeat)
            nursery.start_soon(self._checks.run)
            nursery.start_soon(self.lines.run)
            nursery.start_soon(self.keys.run)
            task_status.started()
            await self._migrate()
            nursery.start_soon(self._news.run)
            nursery.start_soon(self.files.sweep)
            await self._poll()

    async def _migrate(self) -> None:
        reported = ""
        while True:
            try:
                await self._direct.run(schema.migrate, MIGRATION_TIMEOUT)
            except (Outage, *_MISCONFIGURED) as error:
                cause = error.__cause__ if isinstance(error, Outage) else error
                if isinstance(cause, _MISCONFIGURED):
                    raise StartupError(f"database.url: PostgreSQL says: {cause}") from None
                if isinstance(cause, ValueError):
                    raise StartupError(BAD_URL) from None
                if repr(cause) != reported:
                    reported = repr(cause)
                    log.warning("waiting for PostgreSQL", extra={"reason": reported})
                await trio.sleep(MAX_RECONNECT_DELAY)
            else:
                self.migrated.set()
                return

    def _heartbeat(self) -> float:
        return self._live.config.api.heartbeat_ms / 1000

    async def _poll(self) -> None:
        polled = trio.current_time()
        while True:
            with trio.move_on_after(DEAF_POLL_INTERVAL):
                await self._poll_now.wait()
            due = trio.current_time() >= polled + self._heartbeat()
            if due or self._poll_now.is_set() or not self._news.listening:
                self._poll_now, polled = trio.Event(), trio.current_time()
                with surviving("polling for events"):
                    await self.feed.poll()

    def _hear(self, news: str) -> None:
        """See `news.py` for the items. One that a later release added is passed over."""
        for item in news.split():
            try:
                self._hear_item(item)
            except ValueError:
                log.debug("passed over unreadable news", extra={"item": item[:80]})

    def _hear_item(self, item: str) -> None:
        claimant = self.commits.claimant
        subject, _, detail = item[1:].partition(":")
        match item[0]:
            case "e":
                self.feed.advance(int(subject), int(detail))
            case "w" if claimant and detail in ("", str(self.me.key)):
                claimant.offer(int(subject) if detail else None)
            case "c" if claimant:
                claimant.interrupt(int(subject), int(detail))
            case "p":
                self.feed.note_parked(int(subject))
            case "t":
                self.tenants.forget(UUID(subject))
            case "k":
                self.keys.note_revoked(UUID(subject))
            case "x":
                self.sessions.forget(int(subject))
                self.feed.advance(int(subject), None)
                self.erasure.stirred.set()
                if claimant:
                    claimant.forget(int(subject))
            case "h":
                self.outbox.stirred.set()
            case "a":
                self.external.on_news(int(subject))
            case "*":
                self._poll_now.set()
                if claimant:
                    claimant.offer(None)

    def admit(self) -> None:
        """Refuse a client's request if its reads would only time out behind the others."""
        if self._reading.waiting > MAX_WAITING_READS:
            raise Busy("too many reads are waiting; try again shortly", retry_after=1)

    @property
    def settled(self) -> bool:
        """Connected for so long that any living peer has had time to take its lock again."""
        return trio.current_time() - self._news.since > 4 * MAX_RECONNECT_DELAY

    async def check_with_others(self) -> None:
        """However many ask, they hold one connection. Unlike `check`, it needs `run` running."""
        await self._checks.submit(None)

    async def _check_for_all(self, callers: list[None]) -> list[None]:
        await self.check()
        return callers

    async def check(self) -> None:
        """Raises `Unavailable` unless the database answers and has the schema that we need."""
        try:
            [row] = await self._reading.fetch(SQL["check_schema"], timeout=2)
        except asyncpg.PostgresError as error:
            raise Unavailable(f"the schema is damaged: {error}", retry_after=5) from None
        if row[0] > MIGRATIONS[-1].version:
            raise Unavailable(schema.too_new(row[0], MIGRATIONS[-1].version), retry_after=5)

    async def shared_secret(self, name: str) -> str:
        """A random secret that is the same on every node."""
        [(value,)] = await self._reading.fetch(SQL["shared_secret"], name, secrets.token_hex(24))
        return str(value)

    def statistics(self) -> StoreStatistics:
        batcher = self.commits.batcher
        return StoreStatistics(
            listening=self._news.listening,
            reconnects=self._news.reconnects,
            commits=batcher.batches,
            changes=batcher.items,
            changes_queued=len(batcher),
        )
