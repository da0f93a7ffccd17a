"""The inventory of plugins."""

from keeld.api.call import Access, ApiRoutes, Call
from keeld.wire.plugins import PluginList

routes = ApiRoutes()


@routes.add("GET", "/v1/plugins", Access.TENANT)
async def list_plugins(call: Call) -> PluginList:
    """List this node's plugins with their tools and hooks, and count what the hooks were told."""
    return call.node.plugins.inventory()
