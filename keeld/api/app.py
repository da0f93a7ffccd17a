"""The route table of the sessions listener, behind its guard."""

from quart_trio import QuartTrio

from keeld.api.call import Access, Call, Node
from keeld.api.routes import catalog, events, runtime, sessions, signin, tenants
from keeld.net.routing import Request, Response, Route, build_app

ROUTES = [
    route
    for module in (sessions, events, catalog, tenants, runtime, signin)
    for route in module.routes
]


def sessions_app(node: Node) -> QuartTrio:
    async def serve(route: Route[Call, Access], request: Request) -> Response:
        node.auth.check_source(request)
        caller = None
        match route.access:
            case Access.TENANT:
                caller = await node.auth.tenant(request)
            case Access.OWNER:
                caller = await node.auth.admin_or_tenant(request)
            case Access.ADMIN:
                node.auth.check_admin(request)
        return await route.invoke(Call(node, request, caller), request)

    return build_app(ROUTES, serve, observe=node.metrics.observe)
