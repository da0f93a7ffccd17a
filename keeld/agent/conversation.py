"""Folds a session's log into a transcript, and into what each unfinished run still owes.

This is pure: events go in, in order, and nothing else does. The log has inputs where they were
committed; the transcript has them where the model first saw them, just before the message that
names them in `inputSeqs`. An input whose run ended unanswered is left out, so that one bad input
cannot fail every later run, and a cancelled order is not carried out after all.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from uuid import UUID

from keeld.agent.providers.call import Message, UserTurn
from keeld.events import (
    AssistantMessage,
    Event,
    RunFinished,
    Sampling,
    Selection,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)

_OVERHEAD = 400  # bytes of Python objects around an event's text


@dataclass(slots=True)
class Run:
    inputs: list[int] = field(default_factory=list)
    unanswered: dict[int, UserMessage] = field(default_factory=dict)
    selection: Selection | None = None
    chosen_here: bool = False  # the selection came with one of its own inputs
    params: Sampling | None = None
    last_reply: AssistantMessage | None = None
    turns: int = 0
    turns_on_input: int = 0  # since it last took up an input
    input_tokens: int = 0
    output_tokens: int = 0


class Conversation:
    def __init__(self) -> None:
        self.last_seq = 0
        self.size = 0  # roughly, in memory
        self.open_calls: dict[str, ToolCall] = {}
        self._messages: list[Message] = []
        self._runs: dict[UUID | None, Run] = {}
        self._selection: Selection | None = None
        self._abandoned: dict[int, UserMessage] = {}  # by the last run, if it failed

    def run(self, id: UUID | None) -> Run:
        """A run with no input of its own takes up those that the last run failed to answer."""
        return self._runs.get(id) or Run(
            unanswered=dict(self._abandoned), selection=self._selection
        )

    def needs_reply(self, id: UUID) -> bool:
        return bool(self.run(id).unanswered) or (
            bool(self._messages) and isinstance(self._messages[-1], ToolResult)
        )

    def transcript(self, id: UUID) -> list[Message]:
        """What the model is to see next in that run."""
        unanswered = self.run(id).unanswered.values()
        return [*self._messages, *self._missing_results(), *map(_user_turn, unanswered)]

    def apply(self, events: Iterable[Event]) -> None:
        """Take those of `events` that continue the log."""
        for event in events:
            if event.seq != self.last_seq + 1:
                continue
            match event.decode():
                case UserMessage() as message:
                    self._add_input(event.run_id, event.seq, message)
                case AssistantMessage() as message:
                    self._add_reply(event.run_id, message)
                case ToolResult() as result:
                    if self.open_calls.pop(result.tool_call_id, None):
                        self._messages.append(result)
                case RunFinished() as finished:
                    self._close_calls()
                    run = self.run(event.run_id)
                    self._runs.pop(event.run_id, None)
                    self._abandoned = run.unanswered if finished.status == "failed" else {}
            self.last_seq = event.seq
            self.size += len(event.payload) + _OVERHEAD

    def _add_input(self, id: UUID | None, seq: int, message: UserMessage) -> None:
        run = self._runs.setdefault(id, Run(selection=self._selection))
        run.inputs.append(seq)
        run.unanswered[seq] = message
        run.params = message.params or run.params
        if message.selection:
            run.selection = self._selection = message.selection
            run.chosen_here = True

    def _add_reply(self, id: UUID | None, message: AssistantMessage) -> None:
        self._close_calls()
        run = self._runs[id] = self.run(id)
        for seq in message.input_seqs:
            if asked := run.unanswered.pop(seq, None) or self._abandoned.get(seq):
                self._messages.append(_user_turn(asked))
        self._messages.append(message)
        self.open_calls = {call.id: call for call in message.calls}
        run.last_reply = message
        run.turns += 1
        run.turns_on_input = 1 if message.input_seqs else run.turns_on_input + 1
        run.input_tokens += message.usage.input_tokens
        run.output_tokens += message.usage.output_tokens

    def _missing_results(self) -> list[ToolResult]:
        return [failure(call, "This call has no result.") for call in self.open_calls.values()]

    def _close_calls(self) -> None:
        self._messages += self._missing_results()
        self.open_calls = {}


def failure(call: ToolCall, reason: str) -> ToolResult:
    return ToolResult(call.id, call.name, (Text(reason),), is_error=True)


def _user_turn(message: UserMessage) -> UserTurn:
    return UserTurn((Text(message.text),))
