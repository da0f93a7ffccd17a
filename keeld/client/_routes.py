"""Every route of the sessions API. Each topic describes its own, once for both clients."""

from keeld.client._catalog import CatalogRoutes
from keeld.client._decisions import DecisionRoutes
from keeld.client._external import ExternalRoutes
from keeld.client._files import FileRoutes
from keeld.client._mcp import McpRoutes
from keeld.client._node import NodeRoutes
from keeld.client._sessions import SessionRoutes
from keeld.client._subagents import SubagentRoutes
from keeld.client._tenants import TenantRoutes
from keeld.client._triggers import TriggerRoutes


class Routes(
    SessionRoutes,
    FileRoutes,
    DecisionRoutes,
    SubagentRoutes,
    TriggerRoutes,
    ExternalRoutes,
    CatalogRoutes,
    McpRoutes,
    TenantRoutes,
    NodeRoutes,
):
    pass
