"""The keys of `plugins`."""

from typing import Annotated, Any

from keeld.config.tools import Approval
from keeld.config.values import Millis, Section

# Any JSON value, in which each env:NAME and file:PATH is read as a `Secret`.
Setting = Annotated[Any, "may hold secrets"]


class Plugin(Section, frozen=True):
    approval: Approval = ()
    timeout_ms: Millis | None = None
    settings: dict[str, Setting] = {}
