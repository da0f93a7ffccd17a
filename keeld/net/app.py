"""The Quart application: find the route, have its API serve it, send the answer or the error."""

import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import urlsplit

import msgspec
import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable
from quart_trio import QuartTrio
from quart_trio.asgi import TrioASGIHTTPConnection
from werkzeug import exceptions

from keeld.errors import NotFound, Refusal
from keeld.net.messages import JSON, Raw, Request, Response, Stream
from keeld.net.table import A, C, Route

UNMATCHED = "unmatched"  # the route name that `observe` gets when there is no route
SENDS_IN_A_ROW = 16  # a write that fits the socket lets no other task run

logger = logging.getLogger(__name__)


class _WrongMethod(Refusal):
    status = 405

    def __init__(self, method: str, allowed: Iterable[str]) -> None:
        self.allow = ", ".join(sorted(allowed))
        super().__init__(f"this path does not take {method}; use {self.allow}")


class _Exchange(TrioASGIHTTPConnection):
    """One request, handled from start to end in the task that called the app.

    Quart's own class starts two more tasks, buffers the body whether or not anyone reads it,
    and ends a response after a minute. Here the connection below does the watching.
    """

    app: "_App"
    _route_name = UNMATCHED
    _head_sent = False

    async def __call__(self, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        self._began = time.perf_counter()
        self._send = send
        self._request = Request(self.scope, receive)
        try:
            response = await self.app.serve(self._match(), self._request)
            if isinstance(response, Stream):
                await self._send_stream(response)
            else:
                await self._send_whole(response)
        except Exception as error:
            answer = self._explain(error)
            if not self._head_sent:
                await self._send_whole(answer)
        finally:
            del self._request  # it points back at us, and a cycle would wait for the collector

    def _match(self) -> Route[Any, Any]:
        request = self._request
        path = self.scope["raw_path"].decode("ascii")  # still encoded, so %2F splits nothing
        if not path.startswith("/"):
            path = urlsplit(path).path
        try:
            endpoint, request.segments = self.app.matcher.match(path, request.method)
        except exceptions.MethodNotAllowed as error:
            raise _WrongMethod(request.method, error.valid_methods or ()) from None
        except exceptions.NotFound:
            raise NotFound(f"there is no route {path[:200]}; check the path") from None
        route = self.app.routes[endpoint]
        self._route_name = route.name
        return route

    async def _send_whole(self, response: Raw) -> None:
        await self._send_head(response)
        await self._send_body(response.content, more=False)

    async def _send_stream(self, response: Stream) -> None:
        sends = itertools.count(1)

        async def send(data: bytes) -> None:
            await trio.lowlevel.checkpoint_if_cancelled()  # a cancelled send sends nothing
            if not self._head_sent:
                await self._send_head(response)
            await self._send_body(data, more=True)
            if self._request.method == "HEAD":
                producing.cancel()
            if next(sends) % SENDS_IN_A_ROW == 0:
                await trio.lowlevel.cancel_shielded_checkpoint()

        with trio.CancelScope() as producing:
            await response.produce(send)
        if not self._head_sent:
            await self._send_head(response)
        await self._send_body(b"", more=False)

    async def _send_head(self, response: Response) -> None:
        headers = [
            (b"x-request-id", self._request.request_id.encode()),
            (b"x-content-type-options", b"nosniff"),
        ]
        if response.content_type:
            headers.append((b"content-type", response.content_type.encode()))
        if isinstance(response, Raw) and response.status not in (204, 304):
            headers.append((b"content-length", b"%d" % len(response.content)))
        headers += [(name.encode(), value.encode()) for name, value in response.headers.items()]
        await self._send(
            {"type": "http.response.start", "status": response.status, "headers": headers}
        )
        self._head_sent = True
        if self.app.observe:
            self.app.observe(self._route_name, response.status, time.perf_counter() - self._began)

    def _send_body(self, data: bytes, *, more: bool) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": more})

    def _explain(self, error: Exception) -> Raw:
        leaf = error
        while isinstance(leaf, ExceptionGroup) and len(leaf.exceptions) == 1:
            leaf = leaf.exceptions[0]
        if isinstance(leaf, Refusal):
            return _refusal(leaf)
        request_id = self._request.request_id
        logger.error(
            "request failed",
            exc_info=error,
            extra={"route": self._route_name, "request_id": request_id},
        )
        message = f"internal error; the server's log has the details under request {request_id}"
        return Raw(msgspec.json.encode({"error": message}), JSON, status=500)


def _refusal(refusal: Refusal) -> Raw:
    headers = {}
    if refusal.retry_after is not None:
        headers["Retry-After"] = str(max(0, math.ceil(refusal.retry_after)))
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if isinstance(refusal, _WrongMethod):
        headers["Allow"] = refusal.allow
    content = msgspec.json.encode({"error": str(refusal), **refusal.fields})
    return Raw(content, JSON, status=refusal.status, headers=headers)


class _App(QuartTrio):
    asgi_http_class = _Exchange

    def __init__(
        self,
        routes: Iterable[Route[C, A]],
        serve: Callable[[Route[C, A], Request], Awaitable[Response]],
        observe: Callable[[str, int, float], None] | None,
    ) -> None:
        super().__init__("keeld", static_folder=None)
        self.serve = serve
        self.observe = observe
        self.routes: dict[str, Route[Any, Any]] = {}
        self.url_map.merge_slashes = self.url_map.strict_slashes = False  # never redirect
        for route in routes:
            endpoint = f"{route.method} {route.path}"
            if self.routes.setdefault(endpoint, route) is not route:
                raise ValueError(f"{endpoint} has two handlers")
            rule = route.path.replace("{", "<").replace("}", ">")
            self.add_url_rule(
                rule, endpoint, methods=[route.method], provide_automatic_options=False
            )
        self.matcher = self.url_map.bind("")  # once: no route depends on the host


def build_app(
    routes: Iterable[Route[C, A]],
    serve: Callable[[Route[C, A], Request], Awaitable[Response]],
    *,
    observe: Callable[[str, int, float], None] | None = None,
) -> QuartTrio:
    """Return the application for a `Listener`.

    `serve` checks the caller against `route.access` and then calls `route.invoke`. `observe`
    gets each reply's route name and status, and the seconds until its head.
    """
    return _App(routes, serve, observe)
