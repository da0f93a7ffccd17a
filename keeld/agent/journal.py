"""An attempt's view of its session's log: it writes under the lease, and folds what is there."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec
import trio
from msgspec.structs import replace

from keeld.agent.conversation import Conversation, Run
from keeld.agent.edits import describe_replacement
from keeld.config.active import Generation
from keeld.db.pool import through_outages
from keeld.events import (
    DRAFTS_PER_ATTEMPT,
    AssistantMessage,
    Ending,
    Event,
    Payload,
    Replacement,
    RunFinished,
    SharedLimit,
    Tokens,
    Usage,
)
from keeld.sessions import Sessions
from keeld.sessions.commits import Finish, Write
from keeld.sessions.leases import Lease
from keeld.wire.harness import SubagentResult, SubagentStatus
from keeld.wire.sessions import LoadoutView

OVER_BUDGET = "budgetExhausted"
MAX_WARNINGS = 50  # of one run
MAX_WARNING_LENGTH = 600


@dataclass
class Journal:
    _sessions: Sessions
    lease: Lease
    conversation: Conversation
    generation: Generation
    _keep: Callable[[], bool]  # whether this node wants the session's next run too
    is_folding: bool = True  # if not, `conversation` is empty, and the run can only be ended
    reached_limit: str | None = None  # of the run or an ancestor, as of the last model call
    result: SubagentResult | None = None
    finished: RunFinished | None = None
    finished_run: Run | None = None
    drafts: int = 0  # that this attempt has numbered
    _warnings: dict[str, None] = field(default_factory=dict)
    _wasted: tuple[int, float] | None = None  # tokens and dollars
    _has_wasted: bool = False  # so the log does not tell what the run has cost
    _has_opened_waits: bool = False

    def __post_init__(self) -> None:
        if not self.lease.may_read_log:
            self._stop_folding()

    @property
    def run(self) -> Run:
        return self.conversation.run(self.lease.run_id)

    @property
    def limits(self) -> tuple[SharedLimit, ...]:
        return self.run.limits(self.lease.run_id)

    def waste(self, usage: Usage) -> None:
        """For a call that leaves no usage in the log. The next write counts it towards limits."""
        tokens, usd = self._wasted or (0, 0.0)
        self._has_wasted = True
        self._wasted = tokens + usage.total_tokens, usd + (usage.cost_usd or 0)

    def next_draft(self) -> int:
        """A number for a model call, above those of all earlier calls of the run."""
        self.drafts = min(self.drafts + 1, DRAFTS_PER_ATTEMPT)
        return (self.lease.attempt - 1) * DRAFTS_PER_ATTEMPT + self.drafts

    def warn(self, warning: str) -> None:
        """Tell the caller, in the next reply and at the run's end, of something left out."""
        if len(self._warnings) + len(self.run.warnings) < MAX_WARNINGS:
            self._warnings[warning[:MAX_WARNING_LENGTH]] = None

    @contextmanager
    def trial(self) -> Iterator[None]:
        """If the block fails, its warnings are about a request that gave no reply, and go."""
        before = dict(self._warnings)
        try:
            yield
        except Exception:
            self._warnings = before
            raise

    def new_warnings(self) -> tuple[str, ...]:
        """Those that no committed reply of the run has."""
        return tuple(each for each in self._warnings if each not in self.run.warnings)

    async def append(self, *events: Payload, despite_cancel: bool = False) -> None:
        await self.write(Write(events, despite_cancel=despite_cancel))

    async def finish(
        self,
        status: Ending,
        stop_reason: str,
        *,
        reply: AssistantMessage | None = None,
        error: str | None = None,
        output: object = msgspec.UNSET,
    ) -> None:
        """End the run, with `reply` in the same commit. A guide input may keep it going."""
        run, lease = self.run, self.lease
        inputs = run.inputs
        if not self.is_folding:
            read = partial(self._sessions.logs.inputs_of_run, lease.session.sid, lease.run_id)
            inputs = await through_outages(read)
        used = run.usage + reply.usage if reply and reply.is_model_call else run.usage
        event = RunFinished(
            run_id=lease.run_id,
            input_seqs=tuple(inputs),
            status=status,
            turns=run.turns + bool(reply),
            tokens=Tokens(used.input_tokens, used.output_tokens, used.total_tokens),
            stop_reason=stop_reason,
            duration_ms=round(1000 * (trio.current_time() - lease.started)),
            error=error,
            output=output,
            warnings=(*run.warnings, *self.new_warnings()),
            attempts=lease.attempt,
            agent_version=lease.agent_version,
            cost_usd=used.cost_usd if self.is_folding and not self._has_wasted else None,
        )
        loadout = LoadoutView(
            loadout_id=lease.session.agent,
            revision=lease.revision,
            generation=self.generation.number,
            owner_epoch=lease.epoch,
            node=self._sessions.node_name,
            config_hash=self.generation.hash,
        )
        result = None
        if run.budget or (lease.session.parent and not self.is_folding):
            last = reply or run.last_reply
            verdict: SubagentStatus = "budget_exhausted" if stop_reason == OVER_BUDGET else status
            result = SubagentResult(verdict, last.text if last else "", event.tokens, error)
        events: list[Payload] = [*self.conversation.missing_results(), *([reply] if reply else [])]
        if run.replaces:  # an edit holds, even if its run never began
            events.insert(0, await self.replacement(run.replaces))
        # A wait for a worker leaves nothing in the log, and any earlier attempt may have opened it.
        may_have_waits = self._has_opened_waits or lease.attempt > 1
        may_have_waits |= run.turns > 0 or run.has_steps or not self.is_folding
        finish = Finish(event, loadout, self._keep(), may_have_waits, result)
        await self.write(Write(events, finish, despite_cancel=status == "cancelled"))
        if lease.ending:
            self.finished, self.finished_run, self.result = event, run, result

    async def replacement(self, seq: int) -> Replacement:
        sid, until = self.lease.session.sid, self.conversation.last_seq
        return await describe_replacement(self._sessions.logs, sid, seq, until)

    async def release(self, unreadable: str | None = None) -> None:
        """Leave the run for another attempt. With a reason, only to a later release's."""
        await self.write(Write(release=True, despite_cancel=True, unreadable=unreadable))

    async def refresh(self) -> None:
        """Catch up with the log.

        This also settles the fate of a write that was interrupted, since a later step shuts out
        any earlier one that is still on its way.
        """
        await self.write(Write(despite_cancel=True))

    async def write(self, write: Write) -> None:
        self._has_opened_waits |= bool(write.waits)
        lease = self.lease
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            lease.writing.acquire_nowait()  # saves a turn of the scheduler
        except trio.WouldBlock:
            await lease.writing.acquire()
        try:
            lease.step += 1
            if self._wasted:
                write, self._wasted = replace(write, wasted=self._wasted), None
            if limits := self.limits:
                write = replace(write, limited_runs=[each.run_id for each in limits])
            fold_from = self.conversation.history.replay_from
            if self.is_folding and self.conversation.is_whole and fold_from != lease.fold_from:
                write, lease.fold_from = replace(write, fold_from=fold_from), fold_from
            seen = self.conversation.last_seq if self.is_folding else lease.last_seq
            outcome = await self._sessions.commits.write(lease, lease.step, write, seen)
            self._fold(outcome.events)
            if not lease.ending:
                await self.catch_up(outcome.seq)
        finally:
            lease.writing.release()

    async def catch_up(self, seq: int) -> None:
        """Fold the log up to `seq`."""
        self._fold(self.lease.events)
        self.lease.events = []
        await self._read_up_to(seq)
        if not self.conversation.is_whole:
            seq, self.conversation = self.conversation.last_seq, Conversation()
            await self._read_up_to(seq)

    async def _read_up_to(self, seq: int) -> None:
        while self.is_folding and (known := self.conversation.last_seq) < seq:
            read = partial(self._sessions.logs.read, self.lease.session.sid, known)
            page = await through_outages(read)
            if not page.events or page.events[0].seq > known + 1:
                self._stop_folding()
                raise LookupError(f"the log lacks event {known + 1}")
            self.lease.last_seq = max(self.lease.last_seq, page.events[-1].seq)
            self._fold(page.events)

    def _fold(self, events: Iterable[Event]) -> None:
        try:
            if self.is_folding:
                self.conversation.apply(events)
        except Exception:
            self._stop_folding()
            raise

    def _stop_folding(self) -> None:
        self.is_folding, self.conversation = False, Conversation()
