"""An attempt's hold on its session's log: it writes under the lease, and folds what is there."""

from collections.abc import Callable
from functools import partial

import msgspec
import trio

from keeld.agent.conversation import Conversation, Run
from keeld.config.live import Generation
from keeld.events import AssistantMessage, Ending, Partial, Payload, RunFinished, Tokens
from keeld.store.leases import Finish, Write
from keeld.store.model import Lease
from keeld.store.pool import through_outages
from keeld.store.store import Store
from keeld.wire.harness import SubagentResult, SubagentStatus
from keeld.wire.sessions import LoadoutView
from keeld.wire.tenants import TenantDocument

OVER_BUDGET = "budgetExhausted"


class Journal:
    """`keep` says whether this node wants the session's next run too."""

    def __init__(
        self,
        store: Store,
        lease: Lease,
        conversation: Conversation,
        generation: Generation,
        keep: Callable[[], bool],
    ) -> None:
        self._store = store
        self._keep = keep
        self._step = 0
        self._lock = trio.StrictFIFOLock()
        self.lease = lease
        self.conversation = conversation
        self.generation = generation
        self.ended = False  # the lease was given up
        self.wasted_tokens = 0  # an estimate, for a call that was cut short
        self.parked = False
        self.result: SubagentResult | None = None
        self.finished: RunFinished | None = None

    @property
    def run(self) -> Run:
        return self.conversation.run(self.lease.run_id)

    @property
    def is_writing(self) -> bool:
        return self._lock.locked()

    async def open(self) -> None:
        self.conversation.apply(self.lease.events)
        await self._read_until(self.lease.last_seq)

    async def document(self) -> TenantDocument:
        tenant, revision = self.lease.session.tenant, self.lease.revision
        return (await through_outages(partial(self._store.tenants.get, tenant, revision))).document

    def emit(self, piece: Partial) -> None:
        self._store.feed.publish_partial(self.lease.session.sid, self.conversation.last_seq, piece)

    async def append(self, *events: Payload, despite_cancel: bool = False) -> None:
        await self._write(Write(events, despite_cancel=despite_cancel))

    async def finish(
        self,
        status: Ending,
        stop_reason: str,
        *,
        reply: AssistantMessage | None = None,
        error: str | None = None,
        output: object = msgspec.UNSET,
    ) -> None:
        """End the run, with `reply` in the same commit. Check `ended`: a guide may have come."""
        run, lease = self.run, self.lease
        used = run.input_tokens, run.output_tokens
        if reply:
            used = used[0] + reply.usage.input_tokens, used[1] + reply.usage.output_tokens
        event = RunFinished(
            run_id=lease.run_id,
            input_seqs=tuple(run.inputs),
            status=status,
            turns=run.turns + bool(reply),
            tokens=Tokens(*used, sum(used)),
            stop_reason=stop_reason,
            duration_ms=round(1000 * (trio.current_time() - lease.started)),
            error=error,
            output=output,
        )
        loadout = LoadoutView(
            loadout_id=lease.session.agent,
            revision=lease.revision,
            generation=self.generation.number,
            owner_epoch=lease.epoch,
            node=self._store.me.name,
            config_hash=self.generation.hash,
        )
        result = None
        if run.budget:
            last = reply or run.last_reply
            verdict: SubagentStatus = "budget_exhausted" if stop_reason == OVER_BUDGET else status
            result = SubagentResult(verdict, last.text if last else "", event.tokens, error)
        events: list[Payload] = [*self.conversation.missing_results(), *([reply] if reply else [])]
        finish = Finish(event, loadout, self._keep(), run.turns > 0, result)
        await self._write(Write(events, finish, despite_cancel=status == "cancelled"))
        if self.ended:
            self.finished, self.result = event, result

    async def line_up(self, provider: str, most: int, give_up: Callable[[], bool]) -> bool:
        """Wait for a place at the provider, which the next write gives up."""
        return await self._store.lines.enter(self.lease, provider, most, give_up)

    async def park(self) -> None:
        """Give up the lease until a nudge. Check `ended`: one may have come already."""
        await self._write(Write(park=True))
        self.parked = self.ended

    async def release(self) -> None:
        """Leave the run for another attempt."""
        await self._write(Write(release=True, despite_cancel=True))

    async def refresh(self) -> None:
        """Catch up with the log.

        This also settles the fate of a write that was interrupted, since a later step shuts out
        any earlier one that is still on its way.
        """
        wasted, self.wasted_tokens = self.wasted_tokens, 0
        await self._write(Write(despite_cancel=True, wasted_tokens=wasted))

    async def _write(self, write: Write) -> None:
        async with self._lock:
            self._step += 1
            seen = self.conversation.last_seq
            outcome = await through_outages(
                partial(self._store.leases.write, self.lease, self._step, seen, write)
            )
            self.conversation.apply(outcome.events)
            self.ended = outcome.status == "ended"
            if not self.ended:
                await self._read_until(outcome.seq)

    async def _read_until(self, seq: int) -> None:
        while self.conversation.last_seq < seq:
            page = await through_outages(
                partial(self._store.logs.read, self.lease.session.sid, self.conversation.last_seq)
            )
            self.conversation.apply(page.events)
