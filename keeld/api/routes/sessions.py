"""Sessions, their inputs and their runs."""

from uuid import UUID

from keeld.api.call import Access, ApiRoutes, Call
from keeld.net.routing import Reply
from keeld.wire.sessions import (
    CancelReceipt,
    Enqueued,
    Input,
    InputReceipt,
    LoadoutView,
    NewSession,
    Retry,
    RunView,
    SessionCreated,
    SessionFilter,
    SessionPage,
    SessionView,
)

routes = ApiRoutes()


@routes.add("POST", "/v1/sessions", Access.TENANT, status=201)
async def create_session(call: Call, body: NewSession) -> SessionCreated:
    """Create a session. An id that exists already answers the same, and changes nothing."""
    return SessionCreated((await call.node.intake.create_session(call.tenant, body)).id)


@routes.add("GET", "/v1/sessions", Access.TENANT)
async def list_sessions(call: Call, query: SessionFilter) -> SessionPage:
    """List sessions, the most recently updated first."""
    return await call.node.store.sessions.page(call.tenant, query)


@routes.add("GET", "/v1/sessions/{session_id}", Access.TENANT)
async def get_session(call: Call, session_id: UUID) -> SessionView:
    """Read one session, as the list shows it."""
    return await call.node.store.sessions.view(call.tenant, session_id)


@routes.add("DELETE", "/v1/sessions/{session_id}", Access.TENANT, status=204)
async def delete_session(call: Call, session_id: UUID) -> None:
    """Stop a session and its sub-agents, and erase them for good. Their usage stays."""
    await call.node.store.erasure.erase(await call.session(session_id))


@routes.add("POST", "/v1/sessions/{session_id}/input", Access.TENANT, status=(201, 200))
async def post_input(call: Call, session_id: UUID, body: Input) -> Reply[InputReceipt]:
    """Commit an input and queue its run. A repeated `requestId` answers 200 and runs nothing."""
    receipt = await call.node.store.sessions.submitting(
        call.tenant, session_id, lambda session: call.node.intake.post(session, body)
    )
    return Reply(receipt, status=201 if receipt.created else 200)


@routes.add("POST", "/v1/sessions/{session_id}/retry", Access.TENANT, status=(201, 200))
async def retry_input(call: Call, session_id: UUID, body: Retry) -> Reply[InputReceipt]:
    """Ask an earlier input again, as a new one."""
    receipt = await call.node.intake.retry(await call.session(session_id), body)
    return Reply(receipt, status=201 if receipt.created else 200)


@routes.add("POST", "/v1/sessions/{session_id}/run", Access.TENANT, status=202)
async def queue_run(call: Call, session_id: UUID) -> Enqueued:
    """Queue a run with no new input. It takes up what a failed run left unanswered."""
    await call.node.intake.enqueue(await call.session(session_id))
    return Enqueued(enqueued=True)


@routes.add("GET", "/v1/sessions/{session_id}/run", Access.TENANT)
async def get_run(call: Call, session_id: UUID) -> RunView:
    """Read the current run, or else the last."""
    return await call.node.store.sessions.run(call.tenant, session_id)


@routes.add("GET", "/v1/sessions/{session_id}/run/loadout", Access.TENANT)
async def get_loadout(call: Call, session_id: UUID) -> LoadoutView:
    """Read the configuration under which the last finished run ended."""
    return await call.node.store.sessions.loadout(call.tenant, session_id)


@routes.add("POST", "/v1/sessions/{session_id}/cancel", Access.TENANT, status=(200, 202))
async def cancel_run(call: Call, session_id: UUID) -> Reply[CancelReceipt]:
    """Cancel the current run and those queued behind it. 202 means that it is still stopping."""
    receipt = await call.node.intake.cancel(await call.session(session_id))
    return Reply(receipt, status=202 if receipt.status == "cancelling" else 200)
