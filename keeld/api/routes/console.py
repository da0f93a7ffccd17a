"""The web console's files, and the view of the cluster that it draws."""

from pathlib import Path

from keeld.api.call import Access, ApiRoutes, Call
from keeld.errors import NotFound
from keeld.net.routing import Raw
from keeld.wire.cluster import ClusterView

routes = ApiRoutes()

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# Read once, so that an upgrade on disk does not mix two releases before the restart.
_FILES = {
    file.name: Raw(file.read_bytes(), f"{_TYPES[file.suffix]}; charset=utf-8", headers=_HEADERS)
    for file in Path(__file__).parents[1].glob("console/*")
    if file.suffix in _TYPES
}


@routes.add("GET", "/", Access.OPEN)
async def get_console(call: Call) -> Raw:
    """The web console."""
    return _FILES["index.html"]


@routes.add("GET", "/console/{name}", Access.OPEN)
async def get_console_file(call: Call, name: str) -> Raw:
    """One of the console's files."""
    if name not in _FILES:
        raise NotFound("the console has no such file")
    return _FILES[name]


@routes.add("GET", "/v1/runtime/cluster", Access.ADMIN)
async def get_cluster(call: Call) -> ClusterView:
    """Every member of this node's ring, in ring order, and the topology verdict."""
    return await call.node.survey_cluster()
