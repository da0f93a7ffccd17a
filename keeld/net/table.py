"""The route table. A handler's signature says how to parse its request and describes its reply."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from keeld.net.messages import JSON, Raw, Reply, Request, Response, Stream
from keeld.net.parsing import parse_body, parse_query, parse_segment, query_keys

MAX_BODY = 1024 * 1024

C = TypeVar("C")  # what the API knows about the caller
A = TypeVar("A")  # the API's label for who may call a route
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])


class Route(Generic[C, A]):
    def __init__(
        self,
        method: str,
        path: str,
        access: A,
        statuses: tuple[int, ...],
        max_body: int,
        handler: Callable[..., Awaitable[object]],
    ) -> None:
        hints = get_type_hints(handler, include_extras=True)
        _context, *names = inspect.signature(handler).parameters
        self.method = method
        self.path = path
        self.access = access
        self.statuses = statuses
        self.max_body = max_body
        self.name = handler.__name__
        self.summary = inspect.getdoc(handler) or ""
        self.body_type: type[msgspec.Struct] | None = hints.get("body")
        self.query_type: type[msgspec.Struct] | None = hints.get("query")
        self.path_types = {name: hints[name] for name in names if name not in ("body", "query")}
        returns = hints.get("return")
        self.response_type: Any = get_args(returns)[0] if get_origin(returns) is Reply else returns
        if self.path_types.keys() != set(re.findall(r"\{(\w+)\}", path)):
            raise TypeError(f"{self.name} takes {list(self.path_types)}, but its path is {path}")
        self._handler = handler
        self._decoder = msgspec.json.Decoder(self.body_type) if self.body_type else None
        self._query_keys = query_keys(self.query_type) if self.query_type else {}

    async def invoke(self, context: C, request: Request) -> Response:
        """Parse the request, call the handler, and shape what it returns."""
        request.check_length(self.max_body)
        arguments = {
            name: parse_segment(name, request.segments[name], annotation)
            for name, annotation in self.path_types.items()
        }
        if self.query_type:
            arguments["query"] = parse_query(
                request.query_string, self.query_type, self._query_keys
            )
        if self._decoder:
            arguments["body"] = parse_body(await request.read(self.max_body), self._decoder)
        result = await self._handler(context, **arguments)
        if isinstance(result, Raw | Stream):
            return result
        reply = result if isinstance(result, Reply) else Reply(result)
        status = reply.status or self.statuses[0]
        if reply.body is None:
            return Raw(b"", None, status=status, headers=reply.headers)
        return Raw(msgspec.json.encode(reply.body), JSON, status=status, headers=reply.headers)


class Routes(Generic[C, A]):
    def __init__(self) -> None:
        self._routes: list[Route[C, A]] = []

    def __iter__(self) -> Iterator[Route[C, A]]:
        return iter(self._routes)

    def add(
        self,
        method: str,
        path: str,
        access: A,
        *,
        status: int | tuple[int, ...] = 200,
        max_body: int = MAX_BODY,
    ) -> Callable[[Handler], Handler]:
        """Register the decorated handler. The first `status` is the default.

        The handler takes the caller's context, and then by name each `{parameter}` of the path
        and optionally `body` and `query`, both Structs. It returns a Struct, None, a `Reply`,
        a `Raw` or a `Stream`.
        """
        statuses = (status,) if isinstance(status, int) else status

        def register(handler: Handler) -> Handler:
            self._routes.append(Route(method, path, access, statuses, max_body, handler))
            return handler

        return register
