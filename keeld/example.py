"""The plugin `keel.example`. To write your own, copy this file and give it an entry point:

[project.entry-points."keeld.plugins"]
"my.plugin" = "my_module:plugin"
"""

from collections import deque
from typing import Annotated

from msgspec import Meta

from keeld.plugin import Context, Event, Plugin

plugin = Plugin(version="1.0.0", provides=["cap:example.status"])

# One node's memory, shared by all tenants. Only async functions touch it, so it needs no lock.
_heard: deque[Event] = deque(maxlen=1000)


@plugin.hook("trigger.after")
@plugin.hook("decision.answered")
@plugin.hook("subagent.finished")
async def remember(event: Event) -> None:
    _heard.append(event)


@plugin.tool(replay_safe=True)
def example_status(context: Context) -> dict[str, object]:
    """Report that the example plugin works, and which session is asking."""
    return {"status": "ok", "version": plugin.version, "session": context.session}


@plugin.tool(replay_safe=True)
async def example_audit_tail(
    context: Context,
    limit: Annotated[int, Meta(ge=1, le=100, description="How many entries")] = 10,
) -> list[dict[str, object]]:
    """List the latest trigger firings, answered decisions and finished sub-agents on this node."""
    own = [event for event in _heard if event.tenant == context.tenant]
    return [{"hook": each.hook, "at": each.at, "session": each.session} for each in own[-limit:]]
