"""The routes of decisions."""

from collections.abc import Iterable

from keeld.client._cluster import as_uuid
from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import Id, or_new, session_path
from keeld.events import DecisionStatus
from keeld.wire.harness import (
    AnswerReceipt,
    DecisionFilter,
    DecisionPage,
    DecisionReceipt,
    NewAnswer,
    NewDecision,
    NewOption,
    OneDecision,
)


class DecisionRoutes:
    @operation
    def inbox(self, *, limit: int = 200, after: str = "") -> Call[DecisionPage]:
        """The open decisions of all sessions, oldest first."""
        query = DecisionFilter("open", limit, after)
        return Call("GET", "/v1/decisions", DecisionPage, query=query)

    @operation
    def decisions(
        self,
        session: Id | None = None,
        *,
        status: DecisionStatus | None = None,
        limit: int = 200,
        after: str = "",
    ) -> Call[DecisionPage]:
        """Those of one session, or of all; oldest first."""
        path = "/v1/decisions" if session is None else f"{session_path(session)}/decisions"
        return Call("GET", path, DecisionPage, query=DecisionFilter(status, limit, after))

    @operation
    def open_decision(
        self,
        session: Id,
        prompt: str,
        options: Iterable[str | NewOption] = (),
        *,
        request_id: str | None = None,
        kind: str = "approval",
        allow_free_text: bool = False,
        timeout_ms: int | None = None,
    ) -> Call[DecisionReceipt]:
        """Ask a question of your own, for which no run waits."""
        if isinstance(options, str):  # each letter would become an option
            raise TypeError(f"options must be a list, such as [{options!r}]")
        choices = tuple(NewOption(each) if isinstance(each, str) else each for each in options)
        body = NewDecision(prompt, choices, or_new(request_id), kind, allow_free_text, timeout_ms)
        path = f"{session_path(session)}/decisions"
        return Call("POST", path, DecisionReceipt, body, idempotent=True)

    @operation
    def decision(self, session: Id, decision: Id) -> Call[OneDecision]:
        return Call("GET", _path(session, decision), OneDecision)

    @operation
    def answer(
        self,
        session: Id,
        decision: Id,
        option_id: str | None = None,
        *,
        text: str | None = None,
        answered_by: str | None = None,
    ) -> Call[AnswerReceipt]:
        """A tool call's options are `approve` and `deny`. A second, different answer gets 409."""
        body = NewAnswer(option_id, text, answered_by)
        return Call("POST", _path(session, decision), AnswerReceipt, body, idempotent=True)


def _path(session: Id, decision: Id) -> str:
    return f"{session_path(session)}/decisions/{as_uuid(decision, 'decision')}"
