"""A session's log, as pages and as a stream."""

import random
from typing import Annotated
from uuid import UUID

import msgspec

from keeld.api.call import Access, ApiRoutes, Call
from keeld.errors import Invalid, Unavailable
from keeld.events import Event, Partial
from keeld.net import sse
from keeld.net.routing import Send, Stream
from keeld.store.feed import Feed, Subscription
from keeld.store.model import NoSuchSession
from keeld.wire.sessions import (
    EventPage,
    EventRange,
    EventReceipt,
    Input,
    NewEvent,
    Seq,
    StreamOptions,
)

routes = ApiRoutes()


@routes.add("POST", "/v1/sessions/{session_id}/events", Access.TENANT, status=201)
async def append_event(call: Call, session_id: UUID, body: NewEvent) -> EventReceipt:
    """Append a `user.message`, and queue its run."""
    new = Input(body.payload.text, body.payload.request_id)
    receipt = await call.node.intake.post(await call.session(session_id), new)
    return EventReceipt(receipt.seq, deduped=not receipt.created)


@routes.add("GET", "/v1/sessions/{session_id}/events", Access.TENANT)
async def list_events(call: Call, session_id: UUID, query: EventRange) -> EventPage:
    """Read committed events. A page also ends once it holds 1 MiB."""
    session = await call.session(session_id)
    page = await call.node.store.logs.read(session.sid, query.after, query.limit)
    return EventPage(page.events, has_more=query.after + len(page.events) < page.last_seq)


@routes.add("GET", "/v1/sessions/{session_id}/events/stream", Access.TENANT)
async def stream_events(
    call: Call, session_id: UUID, query: StreamOptions
) -> Annotated[Stream, "text/event-stream"]:
    """Follow the log as server-sent events. `Last-Event-ID` wins over `after`."""
    node = call.node
    try:
        after = msgspec.convert(
            call.request.header("last-event-id") or query.after, Seq, strict=False
        )
    except msgspec.ValidationError:
        raise Invalid("Last-Event-ID must be the seq of an event") from None
    session = await call.session(session_id)

    async def produce(send: Send) -> None:
        feed = node.store.feed
        if node.drain.mode:
            raise Unavailable("this node is draining; try again or use another", retry_after=1)
        feed.admit(node.live.config.api.max_streams)
        with feed.subscribe(session, after, is_stream=True, partials=query.partials) as reader:
            if query.partials and feed.relay:
                await feed.relay.ready()
            await reader.catch_up()
            await send(await _frames(reader))
            try:
                await _follow(feed, reader, send)
            except NoSuchSession:
                return

    return sse.event_stream(produce)


async def _follow(feed: Feed, reader: Subscription, send: Send) -> None:
    feed.note_sent(reader)
    while not reader.closed:
        await reader.wait()
        if (frames := await _frames(reader)) or reader.is_silent:
            feed.note_sent(reader)
            await send(frames or sse.HEARTBEAT)
    unread_until = reader.head
    while reader.cursor < unread_until and (frames := await _frames(reader)):
        await send(frames)
    # Spread out, so that the clients of a node do not all come back in the same instant.
    await send(sse.frame("drain", b'{"retry_after_ms":%d}' % random.randint(100, 1000)))


async def _frames(reader: Subscription) -> bytes:
    return b"".join([_frame(item) for item in await reader.take()])


def _frame(item: Event | Partial) -> bytes:
    if isinstance(item, Partial):
        return sse.frame("partial", msgspec.json.encode(item))
    return sse.frame(item.kind, bytes(item.payload), item.seq)
