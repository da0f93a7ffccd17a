"""What a route is given: the node's parts, and who is calling."""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from uuid import UUID

from keeld.agent.mcp.signin import SignIns
from keeld.api.auth import Auth, Guesses
from keeld.audit import Audit
from keeld.config.live import Live
from keeld.harness.decisions import Decisions
from keeld.harness.external.backends import Backends
from keeld.harness.plugins import PluginHost
from keeld.harness.subagents import Subagents
from keeld.harness.triggers.firings import Firings
from keeld.metrics import Metrics
from keeld.net.routing import Request, Routes
from keeld.runs.drain import Drain
from keeld.runs.intake import Intake
from keeld.store.model import NoSuchTenant, Session
from keeld.store.store import Store
from keeld.wire.cluster import ClusterView


class Access(enum.Enum):
    OPEN = enum.auto()
    TENANT = enum.auto()
    OWNER = enum.auto()  # the administrator, or the tenant that the path names
    ADMIN = enum.auto()


@dataclass(frozen=True)
class Node:
    live: Live
    store: Store
    intake: Intake
    drain: Drain
    auth: Auth
    metrics: Metrics
    audit: Audit
    decisions: Decisions
    subagents: Subagents
    plugins: PluginHost
    sign_ins: SignIns
    firings: Firings
    backends: Backends
    webhook_guesses: Guesses  # apart, so that a sender with a wrong token locks out no user
    survey_cluster: Callable[[], Awaitable[ClusterView]]


@dataclass(slots=True)
class Call:
    node: Node
    request: Request
    caller: UUID | None  # None for the administrator, and on an open route

    @property
    def tenant(self) -> UUID:
        assert self.caller is not None, "only a TENANT route has a tenant"
        return self.caller

    async def session(self, id: UUID) -> Session:
        """Of the native routes that post to a session, an external one has only the decisions."""
        session = await self.node.store.sessions.find(self.tenant, id)
        if self.request.method == "POST" and "/decisions" not in self.request.path:
            session.require_native()
        return session

    def own(self, tenant: UUID) -> UUID:
        if self.caller not in (None, tenant):
            raise NoSuchTenant
        return tenant


ApiRoutes = Routes[Call, Access]
