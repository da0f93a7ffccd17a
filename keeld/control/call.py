"""What a control route is given: the node's parts, and who is calling."""

from collections.abc import Callable
from dataclasses import dataclass

from keeld.audit import Audit, Details, Origin
from keeld.config.live import Live
from keeld.control.access import Access, Probe
from keeld.control.generations import Generations
from keeld.metrics import Metrics
from keeld.net.certificates import Certificates
from keeld.net.routing import Routes
from keeld.runs.drain import Drain
from keeld.service.lifecycle import Lifecycle
from keeld.store.store import Store


@dataclass(frozen=True)
class Control:
    live: Live
    generations: Generations
    certificates: Certificates
    audit: Audit
    lifecycle: Lifecycle
    drain: Drain
    store: Store
    metrics: Metrics
    backend_health: Callable[[], tuple[int, int]]  # how many are healthy, and how many not


@dataclass(frozen=True)
class Call:
    control: Control
    origin: Origin
    details: Details  # for the audit event that the call ends with

    @property
    def actor(self) -> str:
        assert self.origin.actor is not None, "only a probe has no actor"
        return self.origin.actor


ControlRoutes = Routes[Call, Access | Probe]
