"""What the ring means for runs: where each should go, and which owners are dead.

All of it is preference. Whatever the ring thinks, a pending run is soon anyone's to claim.
"""

import trio

from keeld.director.director import Director
from keeld.director.directory import Backend
from keeld.store.model import Session

PROMPTLY = 0.5  # how long each rank of nodes has to claim a run before the next may
LOCK_ABSENCE = 0.5
FORGET_AFTER = 60.0


class Router:
    def __init__(self, director: Director, key: int) -> None:
        self._director = director
        self._key = key
        self._members: set[int] = set()  # every process that was seen in the ring
        self._absent_since: dict[int, float] = {}

    def place(self, session: Session, pool: str | None) -> int | None:
        """The process that should run the session, to which its user is now pinned."""
        target = self._target(session, pool, pin=True)
        self._director.commit()
        return target.key if target else None

    def patience(self, session: Session, pool: str | None) -> float:
        """How long a run must have been pending before this node takes it.

        The order is its own node, the pool, other nodes that are up, and nodes marked down.
        """
        target = self._target(session, pool, pin=False)
        if target is None or target.key == self._key:
            return 0
        ranks = {
            backend.key: 0 if pool in (None, backend.tag) else 1
            for backend in self._director.directory.backends.values()
            if backend.key and backend.up and backend is not target
        }
        mine = ranks.get(self._key, 2)
        return PROMPTLY * (1 + len({rank for rank in ranks.values() if rank < mine}))

    def _target(self, session: Session, pool: str | None, *, pin: bool) -> Backend | None:
        directory, key, now = self._director.directory, session.routing_key, trio.current_time()
        target = directory.lookup(key, now, pool, pin=pin, nodes_only=True)
        if target is None and pool is not None:
            return directory.lookup(key, now, nodes_only=True)
        return target

    def dead(self, present: frozenset[int] | None) -> list[int]:
        """The processes whose runs need not wait for their leases.

        `present` has those that hold their lock in the database, and is None while our own
        connection is too young to tell. Both witnesses must agree: the ring alone may only be
        split, and a lock is also lost with its connection or a restart of PostgreSQL.
        """
        now = trio.current_time()
        alive = {member.key for member in self._director.members()}
        self._members |= alive
        absent = () if present is None else self._members - present
        self._absent_since = {key: self._absent_since.get(key, now) for key in absent}
        gone = {key: now - since for key, since in self._absent_since.items() if key not in alive}
        self._members -= {key for key, seconds in gone.items() if seconds > FORGET_AFTER}
        return [key for key, seconds in gone.items() if seconds >= LOCK_ABSENCE]
