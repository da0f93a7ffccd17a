"""All of the client's I/O, once blocking and once not. No decision is taken here."""

import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from contextlib import closing, suppress
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import anyio
import httpx2

from keeld.client._cluster import Cluster
from keeld.client._exchange import Call, Exchange
from keeld.client._subscription import Item, Subscription

P = ParamSpec("P")
R = TypeVar("R")

# An event is as large as an input or a reply. The library's default of 1 MiB is too small.
_MAX_FRAME = 2**27


class Driver(Cluster):
    def _open(self, **settings: Any) -> None:
        self._http = httpx2.Client(**settings)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _perform(self, call: Call[R]) -> R:
        exchange = Exchange(self, call)
        while not exchange.done:
            time.sleep(exchange.pause())
            try:
                response = self._http.send(exchange.request())
            except httpx2.RequestError as error:
                exchange.broke(error)
            else:
                exchange.answered(response)
        return exchange.reply


class AsyncDriver(Cluster):
    def _open(self, **settings: Any) -> None:
        self._http = httpx2.AsyncClient(**settings)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _perform(self, call: Call[R]) -> R:
        exchange = Exchange(self, call)
        while not exchange.done:
            await anyio.sleep(exchange.pause())
            try:
                response = await self._http.send(exchange.request())
            except httpx2.RequestError as error:
                exchange.broke(error)
            else:
                exchange.answered(response)
        return exchange.reply


class operation(Generic[P, R]):
    """Turn a method that describes a call into one that makes it, blocking or not."""

    def __init__(self, describe: Callable[Concatenate[Any, P], Call[R]]) -> None:
        @functools.wraps(describe)
        def blocking(client: Driver, /, *args: P.args, **kwargs: P.kwargs) -> R:
            return client._perform(describe(client, *args, **kwargs))

        @functools.wraps(describe)
        async def awaited(client: AsyncDriver, /, *args: P.args, **kwargs: P.kwargs) -> R:
            return await client._perform(describe(client, *args, **kwargs))

        self._blocking, self._awaited = blocking, awaited

    @overload
    def __get__(self, client: Driver, owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, client: AsyncDriver, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, client: Cluster | None, owner: type) -> Callable[..., Any]:
        function = self._awaited if issubclass(owner, AsyncDriver) else self._blocking
        return function if client is None else MethodType(function, client)


class Stream:
    """Iterate over it. A `with` block connects on entry, so that no later partial is missed."""

    def __init__(self, http: httpx2.Client, subscription: Subscription) -> None:
        self._items = _follow(http, subscription)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        while (item := next(self._items)) is None:
            pass
        return item

    def close(self) -> None:
        self._items.close()

    def __enter__(self) -> Self:
        next(self._items)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """Iterate inside `async with`, which connects on entry and disconnects on exit."""

    def __init__(self, http: httpx2.AsyncClient, subscription: Subscription) -> None:
        self._items = _afollow(http, subscription)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        while (item := await anext(self._items)) is None:
            pass
        return item

    async def aclose(self) -> None:
        await self._items.aclose()

    async def __aenter__(self) -> Self:
        await anext(self._items)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _follow(http: httpx2.Client, subscription: Subscription) -> Generator[Item | None]:
    """The first thing yielded is None, once connected."""
    while True:
        time.sleep(subscription.pause())
        try:
            with closing(http.send(subscription.request(), stream=True)) as response:
                if not response.is_success:
                    response.read()
                    subscription.refused(response)
                    continue
                yield subscription.opened(response)
                for frame in httpx2.EventSource(response, _MAX_FRAME):
                    yield subscription.read(frame)
        except httpx2.RequestError as error:
            subscription.broke(error)
        else:
            subscription.ended()


async def _afollow(
    http: httpx2.AsyncClient, subscription: Subscription
) -> AsyncGenerator[Item | None]:
    while True:
        await anyio.sleep(subscription.pause())
        try:
            response = await http.send(subscription.request(), stream=True)
            frames = aiter(httpx2.EventSource(response, _MAX_FRAME))
            try:
                if not response.is_success:
                    await response.aread()
                    subscription.refused(response)
                    continue
                yield subscription.opened(response)
                async for frame in frames:
                    yield subscription.read(frame)
            finally:
                await _unwind(frames)
                await response.aclose()
        except httpx2.RequestError as error:
            subscription.broke(error)
        else:
            subscription.ended()


async def _unwind(frames: AsyncIterator[object]) -> None:
    # The library nests generators, and aclose() would leave the inner ones to the garbage
    # collector. A cancellation starts at the innermost, and so passes through them all.
    with anyio.CancelScope() as scope, suppress(httpx2.RequestError):
        scope.cancel()
        async for _ in frames:
            pass
