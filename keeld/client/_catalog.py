"""The routes that say what a daemon offers."""

from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.wire.plugins import PluginList
from keeld.wire.runtime import (
    AgentList,
    Capabilities,
    ModelList,
    ProviderList,
)


class CatalogRoutes:
    @operation
    def capabilities(self) -> Call[Capabilities]:
        return Call("GET", "/v1/capabilities", Capabilities)

    @operation
    def providers(self) -> Call[ProviderList]:
        return Call("GET", "/v1/providers", ProviderList)

    @operation
    def models(self) -> Call[ModelList]:
        return Call("GET", "/v1/models", ModelList)

    @operation
    def agents(self) -> Call[AgentList]:
        return Call("GET", "/v1/agents", AgentList)

    @operation
    def plugins(self) -> Call[PluginList]:
        """Those of the node that answers."""
        return Call("GET", "/v1/plugins", PluginList)
