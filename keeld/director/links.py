"""Drives the membership machine: connections and time go in, and its effects are performed."""

import itertools
from collections.abc import Callable, Iterable

import trio

from keeld.director.codec import Decoder
from keeld.director.connection import LINGER, Connection, Lost
from keeld.director.machine import Close, Dial, Effect, Ring, Send
from keeld.director.messages import Message
from keeld.director.port import Port

PURPOSE = "link"
TICK = 0.1

_MESSAGE = Decoder[Message](Message)


class Links:
    def __init__(self, ring: Ring, port: Port, after_step: Callable[[], None]) -> None:
        self._ring = ring
        self._port = port
        self._after_step = after_step
        self._numbers = itertools.count(1)
        self._nursery: trio.Nursery | None = None
        self._closed = trio.Event()
        self.open: dict[int, Connection] = {}

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            try:
                task_status.started()
                while True:
                    with self._port.containing():
                        self._step(self._ring.tick(trio.current_time()))
                    await trio.sleep(TICK)
            finally:
                self._nursery = None

    def perform(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send() if effect.link in self.open:
                    self.open[effect.link].send(effect.message)
                case Close() if effect.link in self.open:
                    self.open[effect.link].end(Lost(effect.reason))
                case Dial() if self._nursery:
                    self._nursery.start_soon(self._dial, effect.addr)

    async def serve(self, connection: Connection, dialed: str | None = None) -> None:
        link, ring = next(self._numbers), self._ring
        self.open[link] = connection
        try:
            self._step(ring.link_up(link, dialed, trio.current_time()))
            await connection.serve(
                _MESSAGE,
                lambda message: self._step(ring.receive(link, message, trio.current_time())),
                lambda: self.perform(ring.writable(link, trio.current_time())),
            )
        except Lost:
            with trio.move_on_after(LINGER):  # our last words may still be queued
                await connection.drain()
            raise
        finally:
            del self.open[link]
            self._closed.set()
            self._closed = trio.Event()
            self._step(ring.link_down(link, trio.current_time()))

    async def closed(self) -> None:
        while self.open:
            await self._closed.wait()

    async def _dial(self, addr: str) -> None:
        linked = refused = False
        with self._port.containing(addr):
            try:
                async with self._port.dial(addr, PURPOSE) as connection:
                    linked = True
                    await self.serve(connection, addr)
            except Lost as lost:
                refused = lost.refused
                raise
        if not linked:
            with self._port.containing(addr):
                self._step(self._ring.dial_failed(addr, refused, trio.current_time()))

    def _step(self, effects: Iterable[Effect]) -> None:
        self.perform(effects)
        self._after_step()
