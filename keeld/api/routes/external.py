"""Sessions that an external agent carries out."""

from uuid import UUID

from keeld.api.call import Access, ApiRoutes, Call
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

routes = ApiRoutes()


@routes.add("POST", "/v1/external/sessions", Access.TENANT, status=201)
async def open_external_session(call: Call, body: NewExternalSession) -> ExternalView:
    """Start a backend's agent on this node, and open a session with it."""
    return await call.node.backends.open(call.tenant, body)


@routes.add("GET", "/v1/external/sessions", Access.TENANT)
async def list_external_sessions(call: Call, query: ExternalFilter) -> ExternalPage:
    """List external sessions, newest first."""
    return await call.node.store.external.page(call.tenant, query)


@routes.add("GET", "/v1/external/sessions/{session_id}", Access.TENANT)
async def get_external_session(call: Call, session_id: UUID) -> ExternalView:
    """Read an external session."""
    return await call.node.store.external.view(call.tenant, session_id)


@routes.add("POST", "/v1/external/sessions/{session_id}/messages", Access.TENANT, status=202)
async def send_external_message(call: Call, session_id: UUID, body: ExternalMessage) -> TurnReceipt:
    """Commit a message for the agent. A session that has lost its agent is first reopened."""
    return await call.node.backends.send(call.tenant, session_id, body)


@routes.add("POST", "/v1/external/sessions/{session_id}/cancel", Access.TENANT)
async def cancel_external_turns(call: Call, session_id: UUID) -> TurnsCancelled:
    """Cancel the current turn and those that wait behind it."""
    session = await call.node.backends.find(call.tenant, session_id)
    return TurnsCancelled(await call.node.store.external.cancel(session))


@routes.add("POST", "/v1/external/sessions/{session_id}/close", Access.TENANT)
async def close_external_session(call: Call, session_id: UUID) -> ExternalClosed:
    """Close the session for good and stop its agent. Its log stays."""
    await call.node.backends.close(call.tenant, session_id)
    return ExternalClosed(closed=True)


@routes.add("GET", "/v1/external/backends", Access.TENANT)
async def list_external_backends(call: Call) -> BackendList:
    """List the configured backends, as this node sees them."""
    return BackendList(await call.node.backends.describe(call.tenant))
