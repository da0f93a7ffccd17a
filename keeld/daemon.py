"""The nursery tree, the list of features, and the wiring of the parts."""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib import import_module
from ipaddress import ip_address

import trio
from quart_trio import QuartTrio

from keeld import __version__, logs
from keeld.agent.attachments import Attachments
from keeld.agent.calls import deny
from keeld.agent.runner import ModelRunner
from keeld.api.app import sessions_app
from keeld.api.auth import Auth
from keeld.api.context import Feature, Services
from keeld.audit import Audit
from keeld.config.control import DirectorSettings
from keeld.config.schema import DEFAULT_AGENT, ECHO, Config
from keeld.config.values import Address
from keeld.control.call import Control
from keeld.control.director.listeners import director_app, mount
from keeld.control.director.topology import survey_cluster
from keeld.control.generations import Generations
from keeld.control.routes import control_app
from keeld.control.signals import obey_signals
from keeld.db.database import Database, NodeIdentity
from keeld.db.pool import open_bridge
from keeld.db.private import PrivatePostgres
from keeld.director.director import Director
from keeld.director.protocol import Member
from keeld.errors import StartupError
from keeld.files.store import FileStore
from keeld.metrics import Metrics
from keeld.net.certificates import Certificates
from keeld.net.limits import room_for_streams
from keeld.net.listener import Listener
from keeld.offload.pool import Offload
from keeld.providers import Providers
from keeld.runs.drain import NodeDrain
from keeld.runs.executor import Executor
from keeld.runs.heartbeat import NodeHeartbeat
from keeld.runs.intake import Intake
from keeld.runs.listing import RunListing
from keeld.runs.scheduler import Scheduler
from keeld.service.invocation import Invocation
from keeld.service.lifecycle import Lifecycle
from keeld.service.sockets import Sockets
from keeld.sessions import Sessions
from keeld.state import StateDir
from keeld.tenants.agents import TenantAgents
from keeld.tenants.keys import Keys
from keeld.tenants.store import Tenants

log = logging.getLogger(__name__)

FEATURES: list[Feature] = [
    import_module(f"keeld.{package}").FEATURE
    for package in (
        "features.conversations",
        "features.search",
        "features.agents",
        "features.tokens",
        "features.decisions",
        "features.client_tools",
        "features.sleep",
        "features.memory",
        "features.subagents",
        "features.plugins",
        "features.mcp",
        "features.acp",
        "features.workers",
        "features.triggers",
        "features.webhooks",
        "features.retention",
        "features.oversight",
        "fronts.responses",
        "fronts.chat",
        "fronts.agui",
        "fronts.ai_sdk",
        "fronts.worker_models",
        "fronts.console",
    )
]

SPARE_CONNECTIONS = 4000  # on the sessions listener, beside the streams
ADMIN_CONNECTIONS = 256


class Daemon:
    """`on_ready` is called once the node can take a turn."""

    _services: Services
    _director: Director

    async def run(self) -> None:
        """Each part outlives those nested in it. Returns after a shutdown drain."""
        services = self._services
        async with (
            open_bridge(),
            _running(partial(obey_signals, self._control), self.lifecycle.report),
            _serving(self._control_listener),
            _running(self._postgres.run if self._postgres else None),
            _running(services.database.run, services.sessions.run, services.keys.run),
            _running(self._director.run),
            _serving(self._director_listener),
            self._providers,
            _running(self._runner.tracer.export.run if self._runner.tracer else None),
            _running(self._offload.run, services.files.run),
            _running(*(task for parts in self._parts for task in parts.tasks)),
            _serving(self._api_listener),
        ):
            with self._director.on_notice(services.scheduler.apply_director_notice):
                async with _running(self._executor.run, self._begin):
                    await services.drain.until_shut_down()
            await self._director.leave()
            await self._heartbeat.leave()
            if self._postgres:
                self._postgres.keep_running = self.lifecycle.restart_requested

    def __init__(
        self,
        invocation: Invocation,
        state: StateDir,
        sockets: Sockets,
        on_ready: Callable[[], None],
    ) -> None:
        self._sockets = sockets
        self._on_ready = on_ready
        self._metrics = Metrics()
        generations = Generations(
            invocation.file, state, invocation.read, lambda: bool(self._services.drain.mode)
        )
        self._active = active = generations.active
        logs.set_level(active.config.log)
        self._audit = Audit(active)
        self._certificates = Certificates(active.config, state)
        self._offload, self._providers = Offload(), Providers()

        self._services = services = self._build_kernel(invocation, state)
        self._parts = [feature.build(services) for feature in FEATURES]
        self._runner = self._build_model_runner()
        runners = [*(parts.runner for parts in self._parts if parts.runner), self._runner]
        sessions, scheduler, drain = services.sessions, services.scheduler, services.drain
        self._heartbeat = NodeHeartbeat(
            active, services.database, sessions, self._director, scheduler
        )
        self._executor = Executor(sessions.leases, scheduler, self._heartbeat, runners)
        self.lifecycle = Lifecycle(invocation, sockets, services.database, self._heartbeat, drain)
        if invocation.paused:
            drain.begin("handoff")

        self._control = Control(
            active,
            generations,
            self._certificates,
            self._audit,
            self.lifecycle,
            drain,
            services.database,
            self._metrics,
            self._health,
        )
        self._listen(state)
        stages = [self._certificates.stage, self._audit.stage, *(p.stage for p in self._parts)]
        for stage in filter(None, [*stages, _stage_log_level]):
            generations.add_stage(stage)
        self._add_metrics(generations)

    def _build_kernel(self, invocation: Invocation, state: StateDir) -> Services:
        active, config = self._active, self._active.config
        if config.database.url:
            self._postgres, url = None, config.database.url.value
        else:
            self._postgres = PrivatePostgres(state.path / "postgres")
            url = self._postgres.url
        name = config.node.id or f"node-{state.identity.hex[:8]}"
        database = Database(config, NodeIdentity(secrets.randbits(53), name, state.identity), url)

        ring, member = config.director, _as_member(config, database.me)
        ring_socket = self._sockets.listen(ring.address, ring.port, keep=False) if ring else None
        self._director = director = Director(
            active, state, member, ring_socket, self._certificates, database.code_secret
        )

        sessions = Sessions(active, database, director, _sql_settings)
        tenants, keys = (
            Tenants(active, database, sessions.commits),
            Keys(database, sessions.commits),
        )
        agents, files = TenantAgents(database, sessions.commits), FileStore(database)
        self._attachments = Attachments(files, sessions.logs, self._offload)
        runs = RunListing(database, sessions.store)
        scheduler = Scheduler(active, database, sessions, director)
        return Services(
            active=active,
            folder=invocation.file.parent.absolute(),
            features=FEATURES,
            database=database,
            sessions=sessions,
            tenants=tenants,
            agents=agents,
            keys=keys,
            files=files,
            offload=self._offload,
            runs=runs,
            intake=Intake(
                active, sessions, tenants, agents, runs, scheduler, self._attachments, self._offload
            ),
            scheduler=scheduler,
            drain=NodeDrain(active, database.me.name, sessions, scheduler, director),
            auth=Auth(active, database, keys, state),
            metrics=self._metrics,
            audit=self._audit,
            survey_cluster=partial(survey_cluster, director),
        )

    def _build_model_runner(self) -> ModelRunner:
        tracer = None
        if (tracing := self._active.config.observability.tracing).endpoint:
            from keeld.agent.tracing import Tracer

            tracer = Tracer(tracing, self._services.database.me.name)
            self._metrics.add("tracing", tracer.export.statistics)
        return ModelRunner(
            self._active,
            self._services.sessions,
            self._services.tenants,
            self._services.agents,
            self._providers,
            self._attachments,
            self._offload,
            built_in=[tool for parts in self._parts for tool in parts.built_in_tools],
            sources=[parts.tools for parts in self._parts if parts.tools],
            approve=next((parts.approve for parts in self._parts if parts.approve), deny),
            client_tool=next((each.client_tool for each in self._parts if each.client_tool), None),
            worker_reply=next((p.worker_reply for p in self._parts if p.worker_reply), None),
            tracer=tracer,
        )

    def _listen(self, state: StateDir) -> None:
        active, config = self._active, self._active.config
        self._director_listener = None
        if ring := config.director:
            app = director_app(self._director, active, state, self._audit)
            self._director_listener = self._listener(
                "director_api", ring.api.address, ring.api.port, app, lambda: ADMIN_CONNECTIONS
            )
        self._api_listener = self._listener(
            "api",
            config.api.address,
            config.api.port,
            sessions_app(self._services, self._runner, self._parts),
            lambda: active.config.api.max_streams + SPARE_CONNECTIONS,
        )
        self._control_listener = self._listen_for_control(config)
        self._sockets.close_unused()

    def _add_metrics(self, generations: Generations) -> None:
        sources: dict[str, Callable[[], object]] = {
            "store": self._services.sessions.statistics,
            "director": self._director.statistics,
            "runs": self._executor.statistics,
            "model": lambda: self._runner.model_counts,
            "tools": lambda: self._runner.tool_counts,
            "offload": self._offload.statistics,
            "generation": generations.statistics,
            "tls": self._certificates.statistics,
            "audit": self._audit.statistics,
        }
        for each in (sources, *(parts.statistics for parts in self._parts)):
            for name, statistics in each.items():
                self._metrics.add(name, statistics)

    def _health(self) -> tuple[int, int]:
        states = [backend.up for backend in self._director.directory.backends.values()]
        return states.count(True), states.count(False)

    def _listener(
        self, name: str, address: Address, port: int, app: QuartTrio, most: Callable[[], int]
    ) -> Listener:
        certificates = self._certificates
        listener = Listener(
            name,
            self._sockets.listen(address, port),
            app,
            tls=partial(certificates.context, name) if name in certificates.names else None,
            max_connections=most,
            on_refused_handshake=partial(self._audit.refused_handshake, name),
        )
        self._metrics.add(name, listener.statistics)
        return listener

    def _listen_for_control(self, config: Config) -> Listener | None:
        settings = config.observability.control_api
        if not settings.enabled:
            return None
        app = control_app(self._control, [mount(self._director)])
        try:
            return self._listener(
                "control", settings.address, settings.port, app, lambda: ADMIN_CONNECTIONS
            )
        except StartupError as error:
            if settings.required:
                raise
            log.error("going on without the control listener", extra={"error": str(error)})
            return None

    async def _begin(self, task_status: trio.TaskStatus[None]) -> None:
        """Announce the node, and then keep what each generation needs prepared."""
        task_status.started()
        ready = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.lifecycle.announce_ready, ready)
            while True:
                generation = self._active.generation
                await self._providers.prepare(generation.config.providers.values())
                await self._services.auth.prepare()
                if not ready.is_set():
                    ready.set()
                    self._announce(generation.config)
                await generation.superseded.wait()

    def _announce(self, config: Config) -> None:
        address = config.api.address.with_port(config.api.port)
        node = self._services.database.me.name
        log.info("ready", extra={"node": node, "address": address, "version": __version__})
        if config.agents[DEFAULT_AGENT].provider == ECHO:
            log.info("the default agent only echoes; set agents.default.provider for a real model")
        if (most := room_for_streams()) < config.api.max_streams:
            log.warning("the open-file limit is too low for api.max_streams", extra={"most": most})
        self._on_ready()


def _as_member(config: Config, me: NodeIdentity) -> Member:
    ring, control = config.director or DirectorSettings(), config.observability.control_api
    host = ring.address if ip_address(control.address).is_unspecified else control.address
    return Member(
        addr=ring.address.with_port(ring.port),
        incarnation=time.time_ns() // 1_000_000,
        key=me.key,
        node=me.name,
        control_url=f"https://{host.with_port(control.port)}" if control.enabled else "",
        version=__version__,
    )


def _sql_settings(config: Config) -> dict[str, object]:
    return {key: value for each in FEATURES for key, value in each.sql_settings(config).items()}


async def _stage_log_level(config: Config) -> Callable[[], None]:
    return partial(logs.set_level, config.log)


@asynccontextmanager
async def _running(*parts: Callable[..., Awaitable[object]] | None) -> AsyncIterator[None]:
    """Start each part that there is, and cancel them all when the block ends."""
    async with trio.open_nursery() as nursery:
        for part in filter(None, parts):
            await nursery.start(part)
        yield
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _serving(listener: Listener | None) -> AsyncIterator[None]:
    async with _running(listener.serve if listener else None):
        yield
        if listener:
            await listener.close()
