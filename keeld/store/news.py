"""Word of what other nodes have committed, and this node's sign of life.

Both ride on one idle connection, which listens and holds the node's advisory lock. News are hints
that save a poll; nothing depends on their arrival. They are items divided by spaces:

    e<sid>:<seq>     that log has reached seq
    w<sid>:<node>    that session's run is pending, and meant for that node if one is named
    c<sid>:<epoch>   the attempt with that epoch is cancelled
    p<sid>           that session's run has parked
    t<tenant>        that tenant has changed
    k<key>           that tenant's key is revoked
    x<sid>           that session is erased
    h                the outbox has something new
    a<sid>           that external session has something for its host
    *                too much to list
"""

import logging
import math
import random
from collections.abc import Callable

import trio

from keeld.store.model import Identity
from keeld.store.pool import Connection, Pool
from keeld.store.statements import SQL

log = logging.getLogger(__name__)

PING_INTERVAL = 2.0
MAX_RECONNECT_DELAY = 0.5


class News:
    def __init__(self, pool: Pool, me: Identity, on_news: Callable[[str], None]) -> None:
        self._pool = pool
        self._me = me
        self._on_news = on_news
        self._connection: Connection | None = None
        self._lost = trio.Event()
        self.since = math.inf  # when the present connection took the lock
        self.reconnects = 0

    @property
    def listening(self) -> bool:
        return self.since < math.inf

    async def run(self) -> None:
        while True:
            try:
                fresh = await self._pool.run(self._ping)
            except Exception as error:
                self._note_loss(repr(error.__cause__ or error))
                await trio.sleep(random.uniform(0.1, MAX_RECONNECT_DELAY))
                continue
            if fresh:
                self.since = trio.current_time()
                self._on_news("*")
            with trio.move_on_after(PING_INTERVAL):
                await self._lost.wait()
                self._note_loss("closed by the server")
                self._lost = trio.Event()

    def _note_loss(self, reason: str) -> None:
        if self.listening:
            log.warning("lost the listening connection to PostgreSQL", extra={"reason": reason})
            self.since = math.inf
            self.reconnects += 1

    async def _ping(self, connection: Connection) -> bool:
        if connection is self._connection:
            await connection.execute("SELECT")
            return False
        await connection.execute(SQL["hold_lock"], self._me.key)
        await connection.add_listener("keeld", self._hear)
        lost = self._lost = trio.Event()
        connection.add_termination_listener(lambda _: lost.set())
        self._connection = connection
        return True

    def _hear(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        sender, _, news = str(payload).partition(" ")
        if sender != str(self._me.key):
            self._on_news(news)
