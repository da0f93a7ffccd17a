"""Each route of the sessions API, described once for both clients."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal
from uuid import UUID, uuid4

from keeld.client._cluster import Cluster, as_uuid
from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._subscription import Subscription
from keeld.events import Record, Selection
from keeld.wire.runtime import (
    AgentList,
    Capabilities,
    Drain,
    DrainMode,
    Health,
    ModelList,
    ProviderList,
    Readiness,
    RuntimeStatus,
)
from keeld.wire.sessions import (
    CancelReceipt,
    Enqueued,
    EventPage,
    EventRange,
    Input,
    InputParams,
    InputReceipt,
    LoadoutView,
    NewSession,
    Retry,
    RunView,
    SessionCreated,
    SessionFilter,
    SessionPage,
    SessionStatus,
    SessionView,
)
from keeld.wire.tenants import (
    NewTenant,
    TenantCreated,
    TenantDocument,
    TenantRevision,
    UsagePage,
    UsageRange,
)

Id = UUID | str


class TenantConfig(Record, frozen=True):
    """The document stays plain JSON, so that an edit keeps the keys of a later release."""

    tenant_id: UUID
    revision: int
    config: dict[str, Any]


class Routes:
    @operation
    def create_session(
        self,
        *,
        session_id: Id | None = None,
        agent: str | None = None,
        user: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Call[SessionCreated]:
        session_id = as_uuid(session_id or uuid4(), "session_id")
        body = NewSession(session_id, agent, user, dict(metadata or {}))
        return Call("POST", "/v1/sessions", SessionCreated, body, idempotent=True)

    @operation
    def sessions(
        self,
        *,
        limit: int = 50,
        after: str = "",
        user: str | None = None,
        agent: str | None = None,
        run_status: SessionStatus | None = None,
    ) -> Call[SessionPage]:
        """One page, the latest first. Pass its `next_cursor` as `after` for the next."""
        query = SessionFilter(limit, after, user, agent, run_status)
        return Call("GET", "/v1/sessions", SessionPage, query=query)

    @operation
    def session(self, session: Id) -> Call[SessionView]:
        return Call("GET", _session(session), SessionView)

    @operation
    def send(
        self,
        session: Id,
        text: str,
        *,
        wait: bool = False,
        request_id: str | None = None,
        delivery: Literal["queue", "guide"] = "queue",
        selection: Selection | None = None,
        params: InputParams | None = None,
    ) -> Call[InputReceipt]:
        """Commit an input. With `wait`, return once its run has settled or parked."""
        body = Input(text, _or_new(request_id), delivery, selection, params, wait)
        return _submission(f"{_session(session)}/input", body)

    @operation
    def retry(
        self,
        session: Id,
        seq: int,
        *,
        wait: bool = False,
        request_id: str | None = None,
        selection: Selection | None = None,
    ) -> Call[InputReceipt]:
        """Ask the input at `seq` again."""
        body = Retry(seq=seq, request_id=_or_new(request_id), selection=selection, wait=wait)
        return _submission(f"{_session(session)}/retry", body)

    @operation
    def queue_run(self, session: Id) -> Call[Enqueued]:
        """Queue a run with no new input."""
        return Call("POST", f"{_session(session)}/run", Enqueued)

    @operation
    def run(self, session: Id) -> Call[RunView]:
        return Call("GET", f"{_session(session)}/run", RunView)

    @operation
    def loadout(self, session: Id) -> Call[LoadoutView]:
        return Call("GET", f"{_session(session)}/run/loadout", LoadoutView)

    @operation
    def events(self, session: Id, *, after: int = 0, limit: int = 200) -> Call[EventPage]:
        return Call("GET", f"{_session(session)}/events", EventPage, query=EventRange(after, limit))

    @operation
    def cancel(self, session: Id) -> Call[CancelReceipt]:
        """Stop the current run, and the inputs queued behind it."""
        return Call("POST", f"{_session(session)}/cancel", CancelReceipt, idempotent=True)

    @operation
    def capabilities(self) -> Call[Capabilities]:
        return Call("GET", "/v1/capabilities", Capabilities)

    @operation
    def providers(self) -> Call[ProviderList]:
        return Call("GET", "/v1/providers", ProviderList)

    @operation
    def models(self) -> Call[ModelList]:
        return Call("GET", "/v1/models", ModelList)

    @operation
    def agents(self) -> Call[AgentList]:
        return Call("GET", "/v1/agents", AgentList)

    @operation
    def create_tenant(self, name: str, *, tenant_id: Id | None = None) -> Call[TenantCreated]:
        headers = {"X-Tenant-ID": str(as_uuid(tenant_id or uuid4(), "tenant_id"))}
        body = NewTenant(name)
        return Call(
            "POST", "/v1/tenants", TenantCreated, body, headers=headers, idempotent=True, admin=True
        )

    @operation
    def tenant_config(self, tenant: Id) -> Call[TenantConfig]:
        return Call("GET", f"{_tenant(tenant)}/config", TenantConfig, admin=True)

    @operation
    def set_tenant_config(
        self, tenant: Id, document: TenantDocument | dict[str, Any]
    ) -> Call[TenantRevision]:
        """Replace the tenant's document. Each call makes a revision."""
        return Call("PUT", f"{_tenant(tenant)}/config", TenantRevision, document, admin=True)

    @operation
    def usage(
        self,
        tenant: Id,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 200,
        after: str = "",
    ) -> Call[UsagePage]:
        query = UsageRange(since, until, limit, after)
        return Call("GET", f"{_tenant(tenant)}/usage", UsagePage, query=query, admin=True)

    @operation
    def health(self) -> Call[Health]:
        return Call("GET", "/v1/health", Health, local=True)

    @operation
    def ready(self) -> Call[Readiness]:
        """A node that is not ready says so in the reply; that is no error."""
        return Call("GET", "/v1/ready", Readiness, local=True, also=503)

    @operation
    def runtime_status(self) -> Call[RuntimeStatus]:
        return Call("GET", "/v1/runtime/status", RuntimeStatus, admin=True, local=True)

    @operation
    def drain(self, mode: DrainMode, *, deadline_ms: int | None = None) -> Call[RuntimeStatus]:
        body = Drain(mode, deadline_ms)
        return Call("POST", "/v1/runtime/drain", RuntimeStatus, body, admin=True, local=True)

    @operation
    def resume(self) -> Call[RuntimeStatus]:
        """Undo a handoff drain."""
        return Call("POST", "/v1/runtime/resume", RuntimeStatus, admin=True, local=True)


def subscription(cluster: Cluster, session: Id, after: int, partials: bool) -> Subscription:
    return Subscription(cluster, f"{_session(session)}/events/stream", after, partials)


def _session(session: Id) -> str:
    return f"/v1/sessions/{as_uuid(session, 'session')}"


def _tenant(tenant: Id) -> str:
    return f"/v1/tenants/{as_uuid(tenant, 'tenant')}"


def _or_new(request_id: str | None) -> str:
    return str(uuid4()) if request_id is None else request_id


def _submission(path: str, body: Input | Retry) -> Call[InputReceipt]:
    until = _is_at_rest if body.wait else None
    return Call("POST", path, InputReceipt, body, idempotent=True, until=until)


def _is_at_rest(receipt: InputReceipt) -> bool:
    return receipt.run_status not in ("pending", "running")
