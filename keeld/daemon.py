"""The nursery tree, and the wiring of its parts."""

import logging
import secrets
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import trio

from keeld import __version__
from keeld.agent.providers import Providers
from keeld.agent.turn import Turns
from keeld.api.app import sessions_app
from keeld.api.auth import Auth
from keeld.api.call import Node
from keeld.config.live import Generation, Live
from keeld.config.schema import Config
from keeld.errors import Unavailable
from keeld.metrics import Metrics
from keeld.net.listener import Listener
from keeld.net.sockets import bind
from keeld.net.tls import server_context
from keeld.runs.drain import Drain
from keeld.runs.executor import Executor
from keeld.runs.intake import Intake
from keeld.state import StateDir
from keeld.store.model import Identity
from keeld.store.pool import open_bridge
from keeld.store.private import PrivatePostgres
from keeld.store.store import Store

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 4000  # beside the streams


class Daemon:
    """`on_ready` is called once the node can take a turn."""

    def __init__(
        self, config: Config, state: StateDir, on_ready: Callable[[], None] = lambda: None
    ) -> None:
        self._on_ready = on_ready
        self._live = live = Live(Generation(1, config))
        name = config.node.id or f"node-{state.identity.hex[:8]}"

        self._postgres = None
        if config.database.url:
            url = config.database.url.value
        else:
            self._postgres = PrivatePostgres(state.path / "postgres")
            url = self._postgres.url
        self._store = store = Store(live, Identity(secrets.randbits(53), name, state.identity), url)

        self._providers = Providers()
        turns = Turns(self._providers)
        self._executor = executor = Executor(store, live, turns)
        self._drain = drain = Drain(store, executor, live)
        self._auth = Auth(live, store, state)

        metrics = Metrics()
        node = Node(live, store, Intake(store, executor, drain, live), drain, self._auth, metrics)
        tls = config.api.tls and server_context(config.api.tls.cert_file, config.api.tls.key_file)
        self._api = Listener(
            "api",
            bind(config.api.address, config.api.port),
            sessions_app(node),
            tls=(lambda: tls) if tls else None,
            max_connections=lambda: live.config.api.max_streams + SPARE_CONNECTIONS,
        )
        metrics.add("api", self._api.statistics)
        metrics.add("store", store.statistics)
        metrics.add("runs", executor.statistics)
        metrics.add("model", turns.statistics)

    async def run(self) -> None:
        """Each part outlives those nested in it. Returns after a shutdown drain."""
        postgres = [self._postgres.run] if self._postgres else []
        async with (
            open_bridge(),
            _running(self._obey_signals),
            _running(*postgres),
            _running(self._store.run),
            self._providers,
            _running(self._api.serve),
        ):
            async with _running(self._executor.run, self._announce):
                await self._drain.until_shut_down()
            await self._api.close()
            with trio.move_on_after(1), suppress(Unavailable):
                await self._store.leases.leave()
        log.info("stopped")

    async def _announce(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        config = self._live.config
        await self._providers.prepare(config.providers.values())
        await self._store.migrated.wait()
        while True:
            with suppress(Unavailable):
                await self._auth.prepare()
                break
            await trio.sleep(0.5)
        address = config.api.address.with_port(config.api.port)
        log.info(
            "ready", extra={"node": self._store.me.name, "address": address, "version": __version__}
        )
        if config.agents["default"].provider == "echo":
            log.info("the default agent only echoes; set agents.default.provider for a real model")
        self._on_ready()

    async def _obey_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            task_status.started()
            async for _ in signals:
                if self._drain.mode == "shutdown":
                    self._drain.hurry()
                else:
                    self._drain.begin("shutdown")


@asynccontextmanager
async def _running(*parts: Callable[..., Awaitable[object]]) -> AsyncIterator[None]:
    """Start each part, and cancel them all when the block ends."""
    async with trio.open_nursery() as nursery:
        for part in parts:
            await nursery.start(part)
        yield
        nursery.cancel_scope.cancel()
