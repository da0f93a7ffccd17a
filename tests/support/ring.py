"""Rings of real keeld processes."""

import httpx2 as httpx

from tests.support.node import eventually, merged, ok
from tests.support.postgres import free_port

TOKEN = "a-token-for-the-director"


def in_ring(make_node, names, each=None, **config):
    """Nodes that all list one another, not yet started. `each` has more settings by name.

    A node gains `addr` (its ring port), `backend` (its name as one), `director_url`, and
    `director(method, path, **options)`, which calls `/api/director` on its own listener.
    """
    ports = {name: free_port() for name in names}
    peers = [f"127.0.0.1:{port}" for port in ports.values()]
    nodes = []
    for name, port in ports.items():
        ring = {"port": port, "peers": peers, "api": {"port": free_port(), "token": TOKEN}}
        settings = merged(merged({"director": ring}, config), (each or {}).get(name, {}))
        node = make_node(name, **settings)
        node.addr, node.backend = f"127.0.0.1:{port}", f"127.0.0.1:{node.port}"
        node.director_url = f"http://127.0.0.1:{ring['api']['port']}"
        node.director = _caller(node)
        nodes.append(node)
    return nodes


def _caller(node):
    def call(method, path, **options) -> httpx.Response:
        url = f"{node.director_url}/api/director{path}"
        return node.http.request(
            method, url, headers={"Authorization": f"Bearer {TOKEN}"}, **options
        )

    return call


def start_ring(make_node, names, each=None, **config):
    nodes = [node.spawn() for node in in_ring(make_node, names, each, **config)]
    for node in nodes:
        node.wait_ready()
    wait_formed(nodes)
    return nodes


def wait_formed(nodes):
    """Until these, and no others, are one healthy ring with all its links."""

    def is_formed(node):
        view = ok(node.director("GET", "/ring"))
        links = [member["link"] for member in view["members"] if member["link"]]
        return {member["addr"] for member in view["members"]} == {each.addr for each in nodes} and [
            link["state"] for link in links
        ] == ["connected"] * min(2, len(nodes) - 1)

    eventually(lambda: all(map(is_formed, nodes)))
    eventually(lambda: ok(nodes[0].director("GET", "/ring/topology"))["healthy"])
