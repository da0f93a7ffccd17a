"""What clients ask of external sessions, and the sessions that this node hosts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from uuid import UUID, uuid4

import trio

from keeld.agent.hooks import Emit
from keeld.config.live import Live
from keeld.errors import BadGateway, Busy, Conflict, Invalid, Unavailable, surviving
from keeld.harness.external.hosting import Hosting
from keeld.store.model import NoSuchSession, Session
from keeld.store.store import Store
from keeld.wire.external import (
    BackendView,
    ExternalMessage,
    ExternalView,
    NewExternalSession,
    TurnReceipt,
)

SWEEP_BATCH = 100
CLOSE_PATIENCE = 5.0


class Backends:
    """Relative commands start at `folder`."""

    _nursery: trio.Nursery

    def __init__(
        self, store: Store, live: Live, emit: Emit, folder: Path, is_draining: Callable[[], bool]
    ) -> None:
        self._store = store
        self._live = live
        self._emit = emit
        self._folder = folder.absolute()
        self._is_draining = is_draining
        self._hosted: set[Hosting] = set()
        self._reserved: list[tuple[str, UUID, UUID]] = []  # backend, tenant, session
        self._faults: dict[str, str | None] = {}  # of each backend's last start here
        store.external.on_news = self._wake

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            while True:
                with surviving("looking for external sessions with no host"):
                    await self._sweep()
                await trio.sleep(self._live.config.runs.lease_ms / 4000)

    async def open(self, tenant: UUID, new: NewExternalSession) -> ExternalView:
        if new.backend not in (known := self._live.config.external_backends):
            names = ", ".join(known) or "(there are none)"
            raise Invalid(f"no backend is named {new.backend!r}; choose one of: {names}")
        await self._store.tenants.get(tenant)
        id = new.session_id or uuid4()
        with ExitStack() as stack:
            try:
                session = await self._store.sessions.find(tenant, id)
            except NoSuchSession:
                stack.enter_context(self._reserving(new.backend, tenant, id))
                await self._store.external.create(tenant, id, new.backend, new.reference or str(id))
                session = await self._store.sessions.find(tenant, id)
            if session.backend != new.backend:
                raise Conflict("this sessionId belongs to a session of another kind; use a new one")
            view = await self._store.external.view(tenant, id)
            if view.node is None and view.external_status != "closed":
                await self._host(session)
        return await self._store.external.view(tenant, id)

    async def send(self, tenant: UUID, id: UUID, message: ExternalMessage) -> TurnReceipt:
        if not message.text.strip():
            raise Invalid("`text` is blank; say something")
        reference = (await self._store.external.view(tenant, id)).external_ref
        session = await self._store.sessions.find(tenant, id)
        sending = session, reference, message.text, message.request_id or str(uuid4())
        if receipt := await self._store.external.send(*sending):
            return receipt
        await self._host(session)
        if receipt := await self._store.external.send(*sending):
            return receipt
        raise BadGateway(f"the backend {session.backend} ended as soon as it had started")

    async def close(self, tenant: UUID, id: UUID) -> None:
        """If its process is here, wait for it, so that the caller can use its place."""
        session = await self.find(tenant, id)
        await self._store.external.close(session)
        with trio.move_on_after(CLOSE_PATIENCE):
            for hosting in self._hostings(session.sid):
                await hosting.ended.wait()

    async def find(self, tenant: UUID, id: UUID) -> Session:
        await self._store.external.view(tenant, id)
        return await self._store.sessions.find(tenant, id)

    async def describe(self, tenant: UUID) -> list[BackendView]:
        counts = await self._store.external.counts(tenant)
        return [
            BackendView(
                name,
                "draining" if self._is_draining() else "ready" if self._has_room(name) else "full",
                "failing"
                if self._faults.get(name)
                else "ok"
                if name in self._faults
                else "unknown",
                counts.get(name, 0),
                self._faults.get(name),
            )
            for name in self._live.config.external_backends
        ]

    def _hostings(self, sid: int) -> list[Hosting]:
        return [each for each in self._hosted if each.session.sid == sid]

    def _places(self) -> set[tuple[str, UUID, UUID]]:
        sessions = (each.session for each in self._hosted)
        return {*self._reserved, *((each.backend, each.tenant, each.id) for each in sessions)}

    def _has_room(self, backend: str) -> bool:
        taken = sum(name == backend for name, _, _ in self._places())
        return taken < self._live.config.external_backends[backend].max_sessions

    @contextmanager
    def _reserving(self, backend: str, tenant: UUID, id: UUID) -> Iterator[None]:
        """Keeps a place while the session is created, so that a 429 leaves no session behind."""
        self._admit(backend, tenant, id)
        self._reserved.append((backend, tenant, id))
        try:
            yield
        finally:
            self._reserved.remove((backend, tenant, id))

    def _admit(self, backend: str, tenant: UUID, id: UUID) -> None:
        if backend not in self._live.config.external_backends:
            raise BadGateway(f"the backend {backend} is not in this node's external_backends")
        if self._is_draining():
            raise Unavailable("this node is draining; try again or use another", retry_after=1)
        if (backend, tenant, id) not in self._places() and not self._has_room(backend):
            limit = f"external_backends.{backend}.max_sessions"
            raise Busy(f"this node is at {limit}; close a session or use another", retry_after=1)

    async def _host(self, session: Session) -> None:
        """Returns once it has a host, here or elsewhere, or is closed."""
        hosting = self._begin(session)
        await hosting.settled.wait()
        if hosting.opened or hosting.fault:
            self._faults[session.backend] = None if hosting.opened else hosting.fault
        if hosting.refusal:
            raise hosting.refusal

    def _begin(self, session: Session) -> Hosting:
        for hosting in self._hostings(session.sid):
            if not hosting.settled.is_set():
                return hosting
        self._admit(session.backend, session.tenant, session.id)
        hosting = Hosting(self._store.external, self._live, self._emit, self._folder, session)
        self._hosted.add(hosting)
        self._nursery.start_soon(self._run, hosting)
        return hosting

    async def _run(self, hosting: Hosting) -> None:
        with surviving("hosting an external session"):
            await hosting.run()
        self._hosted.remove(hosting)

    def _wake(self, sid: int) -> None:
        for hosting in self._hostings(sid):
            hosting.wake()

    async def _sweep(self) -> None:
        """Every node does this. The first to reach a row decides it."""
        backends = self._live.config.external_backends
        for sid, expired in await self._store.external.neglected(SWEEP_BATCH, backends):
            with suppress(NoSuchSession, Busy, Unavailable, BadGateway):
                session = await self._store.sessions.by_sid(sid)
                if expired:
                    await self._store.external.expire(session)
                else:
                    self._begin(session)
