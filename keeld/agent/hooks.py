"""The moments that plugins can hear of. The set is closed."""

from collections.abc import Callable
from typing import Literal, get_args

from msgspec import Struct

from keeld.store.model import Session

Hook = Literal[
    "subagent.started",
    "subagent.finished",
    "trigger.before",
    "trigger.after",
    "turn.started",
    "turn.finished",
    "decision.opened",
    "decision.answered",
]
HOOKS: tuple[Hook, ...] = get_args(Hook)

# Never waits and never raises. It is called on the node where the thing happened.
Emit = Callable[[Hook, Session | None, Struct | dict[str, object]], None]
