"""The routes of sub-agents."""

from keeld.client._cluster import as_uuid
from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import Id, or_new, session_path
from keeld.wire.harness import (
    NewBudget,
    OneSubagent,
    Spawn,
    SubagentFilter,
    SubagentPage,
)


class SubagentRoutes:
    @operation
    def spawn(
        self,
        session: Id,
        task: str,
        *,
        wait: bool = False,
        agent: str | None = None,
        idempotency_key: str | None = None,
        max_turns: int | None = None,
        max_tokens: int | None = None,
        timeout_ms: int | None = None,
    ) -> Call[OneSubagent]:
        """Start a sub-agent. With `wait`, return once it has ended, in failure too."""
        budget = NewBudget(max_turns, max_tokens, timeout_ms)
        return Call(
            "POST",
            f"{session_path(session)}/subagents",
            OneSubagent,
            Spawn(task, agent, or_new(idempotency_key), budget, wait),
            idempotent=True,
            also=502,
            until=(lambda reply: reply.result is not None) if wait else None,
        )

    @operation
    def subagents(
        self, parent: Id | None = None, *, limit: int = 50, after: str = ""
    ) -> Call[SubagentPage]:
        """Those of one session, or of all; newest first."""
        query = SubagentFilter(None if parent is None else as_uuid(parent, "parent"), limit, after)
        return Call("GET", "/v1/subagents", SubagentPage, query=query)

    @operation
    def subagent(self, subagent: Id) -> Call[OneSubagent]:
        return Call("GET", f"/v1/subagents/{as_uuid(subagent, 'subagent')}", OneSubagent)
