"""The SDK's streamable HTTP transport, with bounds on what a server may send."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
import trio
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._per_request_error import PerRequestError

from keeld.agent.mcp.target import MAX_MESSAGE_BYTES, TOO_LARGE, Target
from keeld.errors import Refusal

_CONNECT_TIMEOUT = 10.0
_FAREWELL_TIMEOUT = 1.0


class Denied(PerRequestError):
    """The server would not let the request in."""


@asynccontextmanager
async def http_transport(target: Target) -> AsyncIterator[Any]:
    assert target.settings.url
    client = await trio.to_thread.run_sync(_Client, target)  # it loads certificates
    async with (
        client,
        streamable_http_client(
            target.settings.url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,  # one call's trouble is not that of the others
        ) as streams,
    ):
        yield streams


class _Client(httpx2.AsyncClient):
    def __init__(self, target: Target) -> None:
        super().__init__(
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=8),
            event_hooks={"response": [_bound]},
        )
        self.headers.update({name: each.value for name, each in target.settings.headers.items()})
        self.headers["Accept-Encoding"] = "identity"
        self._credentials = target.credentials

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method == "DELETE":
            with trio.fail_after(_FAREWELL_TIMEOUT):
                return await super().send(request, **options)
        token = await self._sign(request)
        response = await super().send(request, **options)
        if response.status_code == 401 and token:  # so the server did not act on it
            await response.aclose()
            if await self._sign(request, rejected=token):
                response = await super().send(request, **options)
        if response.status_code in (401, 403):  # the SDK would not say which error it was
            await response.aclose()
            raise Denied(f"it answered {response.status_code} {response.reason_phrase}")
        return response

    async def _sign(self, request: httpx2.Request, rejected: str | None = None) -> str | None:
        try:
            token = await self._credentials.token(rejected) if self._credentials else None
        except Refusal as refusal:
            raise Denied(str(refusal)) from None
        if token:
            # The client's own header serves the farewell, which has no time for a refresh.
            request.headers["Authorization"] = self.headers["Authorization"] = f"Bearer {token}"
        elif self._credentials:
            request.headers.pop("Authorization", None)
        return token


async def _bound(response: httpx2.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise httpx2.DecodingError("it compressed its reply, which was not asked for")
    is_events = response.headers.get("content-type", "").startswith("text/event-stream")
    # A stream of events may go on for ever. The SDK bounds each one.
    if not (is_events and response.status_code == 200 and response.request.method != "DELETE"):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            size += len(chunk)
            if size > MAX_MESSAGE_BYTES:
                raise httpx2.DecodingError(TOO_LARGE)
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
