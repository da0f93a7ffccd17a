"""One lease on one run, from its claim until it is settled, released or lost."""

import logging
from collections.abc import Callable

import trio

from keeld.agent.journal import Journal
from keeld.agent.turn import Turns
from keeld.store.model import LeaseLost, NoSuchSession, RunCancelled

log = logging.getLogger(__name__)

MAX_DEATHS = 3


class Attempt:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.lease = journal.lease
        self._holding = trio.CancelScope(deadline=self.lease.expires)
        self._working = trio.CancelScope()
        self.may_move = False  # at a step boundary, if the ring prefers another node by then

    def note_renewal(self) -> None:
        self._holding.deadline = self.lease.expires

    def cancel(self) -> None:
        """Stop the work and end the run as cancelled."""
        self.lease.cancelled = True
        self._working.cancel()

    def interrupt(self) -> None:
        """Stop the work and leave the run for another attempt."""
        self._working.cancel()

    def abandon(self) -> None:
        """Stop at once, and write nothing more."""
        self._holding.cancel()

    async def run(self, turns: Turns, should_leave: Callable[[], bool]) -> str:
        """Returns how it ended: as its run did, or `parked`, `released` or `lost`."""
        journal, session = self.journal, self.lease.session
        if self.lease.attempt == 1:
            turns.emit("turn.started", session, {"runId": str(self.lease.run_id)})
        with self._holding:
            try:
                await self.journal.open()
                await self._work(turns, should_leave)
            except* (LeaseLost, NoSuchSession):
                pass
            except* Exception:
                log.exception("an attempt could not end its run", extra=self.log_fields())
        if journal.result:
            turns.emit("subagent.finished", session, journal.result)
        if journal.finished:
            turns.emit("turn.finished", session, journal.finished)
            return journal.finished.status
        return "parked" if journal.parked else "released" if journal.ended else "lost"

    async def _work(self, turns: Turns, should_leave: Callable[[], bool]) -> None:
        journal, lease = self.journal, self.lease
        error = None
        if lease.deaths >= MAX_DEATHS:
            error = f"{lease.deaths} nodes in a row died during this run, so it is not tried again"
        elif not lease.cancelled:
            try:
                with self._working:
                    await turns.take(journal, should_leave)
            except* RunCancelled:
                lease.cancelled = True
            except* (LeaseLost, NoSuchSession):
                raise
            except* Exception:
                log.exception("a run failed on a bug in keeld", extra=self.log_fields())
                error = "internal error; the log of the node that ran it has the details"
            if not journal.ended:
                await journal.refresh()

        while not journal.ended:
            try:
                if lease.cancelled:
                    await journal.finish("cancelled", "cancelled")
                elif error:
                    await journal.finish("failed", "error", error=error)
                else:
                    await journal.release()
            except RunCancelled:
                lease.cancelled = True

    def log_fields(self) -> dict[str, object]:
        lease = self.lease
        return {"session": lease.session.id, "run": lease.run_id, "attempt": lease.attempt}
