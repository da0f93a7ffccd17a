"""The turn loop. Each step is decided from the log alone, so any attempt can take the next one."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass

import trio
from msgspec.structs import replace

from keeld.agent.conversation import failure
from keeld.agent.journal import Journal
from keeld.agent.loadout import resolve_agent, select
from keeld.agent.providers import Providers
from keeld.agent.providers.call import Completion, Prompt, ProviderError
from keeld.config.schema import Agent
from keeld.errors import Invalid
from keeld.events import AssistantMessage, Partial
from keeld.metrics import counter
from keeld.wire.tenants import TenantDocument

log = logging.getLogger(__name__)

FIRST_BACKOFF = 0.25
MAX_BACKOFF = 30.0


@dataclass
class ModelStatistics:
    calls: int = counter("Model calls that gave a whole reply")
    failures: int = counter("Model calls that failed, whether or not they were made again")
    input_tokens: int = counter("Tokens sent to models")
    output_tokens: int = counter("Tokens that models wrote")


class Turns:
    """What every run on this node works with."""

    def __init__(self, providers: Providers) -> None:
        self.providers = providers
        self.counts = ModelStatistics(0, 0, 0, 0)

    def statistics(self) -> ModelStatistics:
        return self.counts

    async def take(self, journal: Journal, should_leave: Callable[[], bool]) -> None:
        """Work until the lease is given up. `should_leave` is asked at each step boundary."""
        await _Loop(self, journal, await journal.document(), should_leave).run()


class _Loop:
    def __init__(
        self,
        turns: Turns,
        journal: Journal,
        document: TenantDocument,
        should_leave: Callable[[], bool],
    ) -> None:
        self._turns = turns
        self._journal = journal
        self._config = journal.generation.config
        self._document = document
        self._should_leave = should_leave
        self._streamed = journal.lease.attempt > 1  # viewers may hold pieces of a void reply
        self._failing_since: float | None = None
        self._backoff = FIRST_BACKOFF

    async def run(self) -> None:
        while not self._journal.ended:
            try:
                await self._step()
            except (Invalid, ProviderError) as error:
                await self._journal.finish("failed", "error", error=str(error))

    async def _step(self) -> None:
        journal = self._journal
        conversation, run = journal.conversation, journal.run
        if not conversation.open_calls and not conversation.needs_reply(journal.lease.run_id):
            await journal.finish("done", run.last_reply.stop_reason if run.last_reply else "stop")
        elif self._should_leave():
            await journal.release()
        elif conversation.open_calls:
            calls = conversation.open_calls.values()
            await journal.append(*(failure(c, f"There is no tool {c.name!r}.") for c in calls))
        elif run.turns_on_input >= (agent := self._agent()).max_turns and not run.unanswered:
            error = f"the run reached this agent's max_turns, {agent.max_turns} model calls"
            await journal.finish("failed", "maxTurns", error=error)
        elif reply := await self._ask(agent):
            if reply.calls or len(journal.run.unanswered) > len(reply.input_seqs):
                await journal.append(reply)
            else:
                await journal.finish("done", reply.stop_reason, reply=reply)

    def _agent(self) -> Agent:
        run = self._journal.run
        agent = resolve_agent(self._config, self._document, self._journal.lease.session.agent)
        if run.selection:
            try:
                agent = select(self._config, agent, run.selection)
            except Invalid:
                # An earlier choice of a model that has since gone must not fail every run.
                if run.chosen_here:
                    raise
        if run.params:
            given = {name: getattr(run.params, name) for name in run.params.__struct_fields__}
            changes = {name: value for name, value in given.items() if value is not None}
            agent = replace(agent, params=replace(agent.params, **changes))
        return agent

    async def _ask(self, agent: Agent) -> AssistantMessage | None:
        """None after a failure that may pass, once it is time to try again."""
        journal = self._journal
        answering = tuple(journal.run.unanswered)
        prompt = Prompt(
            provider=agent.provider,
            model=agent.model,
            system=agent.system_prompt,
            messages=journal.conversation.transcript(journal.lease.run_id),
            params=agent.params,
        )
        try:
            completion = await self._call(prompt)
        except ProviderError as error:
            await self._pause(prompt.provider, error)
            return None
        self._failing_since, self._backoff = None, FIRST_BACKOFF
        return AssistantMessage(
            role="assistant",
            content=completion.content,
            input_seqs=answering,
            stop_reason=completion.stop_reason,
            provider=agent.provider,
            model=agent.model,
            usage=completion.usage,
        )

    async def _pause(self, provider: str, error: ProviderError) -> None:
        """Raises `error` if the call is not to be made again."""
        now = trio.current_time()
        self._failing_since = self._failing_since or now
        give_up = self._failing_since + self._config.providers[provider].retry_for_ms / 1000
        again = now + max(error.retry_after or 0, random.uniform(self._backoff / 2, self._backoff))
        if not error.transient or again > give_up:
            raise error
        log.warning(
            "a model call failed, and will be made again",
            extra={"provider": provider, "error": str(error)},
        )
        self._backoff = min(2 * self._backoff, MAX_BACKOFF)
        # A pause is a step boundary: the run may leave during it, and takes guides after it.
        with trio.move_on_at(again):
            while not self._should_leave():  # noqa: ASYNC110 (several things decide it)
                await trio.sleep(FIRST_BACKOFF)
        await self._journal.refresh()

    async def _call(self, prompt: Prompt) -> Completion:
        counts = self._turns.counts
        self._void_pieces()
        try:
            completion = await self._turns.providers.complete(
                self._config.providers[prompt.provider], prompt, self._emit
            )
        except ProviderError:
            counts.failures += 1
            self._void_pieces()
            raise
        self._streamed = False
        counts.calls += 1
        counts.input_tokens += completion.usage.input_tokens
        counts.output_tokens += completion.usage.output_tokens
        return completion

    def _emit(self, piece: Partial) -> None:
        self._streamed = True
        self._journal.emit(piece)

    def _void_pieces(self) -> None:
        if self._streamed:
            self._streamed = False
            self._journal.emit(Partial("reset"))
