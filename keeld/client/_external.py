"""The routes of external sessions."""

from uuid import uuid4

from keeld.client._cluster import as_uuid
from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import Id, or_new
from keeld.wire.external import (
    BackendList,
    ExternalClosed,
    ExternalFilter,
    ExternalMessage,
    ExternalPage,
    ExternalView,
    NewExternalSession,
    TurnReceipt,
    TurnsCancelled,
)

_SESSIONS = "/v1/external/sessions"
_START_TIMEOUT = 60.0  # for the calls that may have to start an agent


def _path(session: Id) -> str:
    return f"{_SESSIONS}/{as_uuid(session, 'session')}"


class ExternalRoutes:
    @operation
    def open_external(
        self, backend: str, *, reference: str | None = None, session_id: Id | None = None
    ) -> Call[ExternalView]:
        body = NewExternalSession(backend, reference, as_uuid(session_id or uuid4(), "session_id"))
        return Call("POST", _SESSIONS, ExternalView, body, idempotent=True, timeout=_START_TIMEOUT)

    @operation
    def external_sessions(self, *, limit: int = 50, after: str = "") -> Call[ExternalPage]:
        """One page, the newest first."""
        return Call("GET", _SESSIONS, ExternalPage, query=ExternalFilter(limit, after))

    @operation
    def external_session(self, session: Id) -> Call[ExternalView]:
        return Call("GET", _path(session), ExternalView)

    @operation
    def send_external(
        self, session: Id, text: str, *, request_id: str | None = None
    ) -> Call[TurnReceipt]:
        """Commit a message. The reply comes as events of the session's log."""
        path, body = f"{_path(session)}/messages", ExternalMessage(text, or_new(request_id))
        return Call("POST", path, TurnReceipt, body, idempotent=True, timeout=_START_TIMEOUT)

    @operation
    def cancel_external(self, session: Id) -> Call[TurnsCancelled]:
        return Call("POST", f"{_path(session)}/cancel", TurnsCancelled, idempotent=True)

    @operation
    def close_external(self, session: Id) -> Call[ExternalClosed]:
        return Call("POST", f"{_path(session)}/close", ExternalClosed, idempotent=True)

    @operation
    def external_backends(self) -> Call[BackendList]:
        return Call("GET", "/v1/external/backends", BackendList)
