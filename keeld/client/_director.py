"""The director API of one node, on either of its listeners, for keelctl."""

from keeld.client._control import ControlClient
from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import segment
from keeld.wire.director import (
    BackendList,
    Dump,
    MapQuery,
    Move,
    NewBackend,
    Ok,
    Peer,
    PinList,
    Placement,
    RingStatus,
    Status,
    Topology,
    Weight,
)


def _path(*segments: str) -> str:
    return "/api/director/" + "/".join(map(segment, segments))


class DirectorClient(ControlClient):
    """What it inherits works on the control listener alone."""

    @operation
    def status(self) -> Call[Status]:
        return Call("GET", _path("status"), Status)

    @operation
    def dump(self) -> Call[Dump]:
        return Call("GET", _path("dump"), Dump)

    @operation
    def pins(self) -> Call[PinList]:
        return Call("GET", _path("map"), PinList)

    @operation
    def lookup(self, query: MapQuery) -> Call[Placement]:
        return Call("GET", _path("map"), Placement, query=query)

    @operation
    def backends(self) -> Call[BackendList]:
        return Call("GET", _path("backends"), BackendList)

    @operation
    def add_backend(self, backend: NewBackend) -> Call[Ok]:
        return Call("POST", _path("backends"), Ok, backend)

    @operation
    def update_backend(self, name: str, vhosts: int) -> Call[Ok]:
        return Call("PATCH", _path("backends", name), Ok, Weight(vhosts))

    @operation
    def remove_backend(self, name: str) -> Call[Ok]:
        return Call("DELETE", _path("backends", name), Ok)

    @operation
    def mark_up(self, name: str) -> Call[Ok]:
        return Call("POST", _path("backends", name, "up"), Ok)

    @operation
    def mark_down(self, name: str) -> Call[Ok]:
        return Call("POST", _path("backends", name, "down"), Ok)

    @operation
    def flush(self, name: str) -> Call[Ok]:
        return Call("POST", _path("backends", name, "flush"), Ok)

    @operation
    def move(self, user: str, to: Move) -> Call[Ok]:
        return Call("POST", _path("users", user, "move"), Ok, to)

    @operation
    def kick(self, user: str) -> Call[Ok]:
        return Call("POST", _path("users", user, "kick"), Ok)

    @operation
    def ring(self) -> Call[RingStatus]:
        return Call("GET", _path("ring"), RingStatus)

    @operation
    def topology(self) -> Call[Topology]:
        return Call("GET", _path("ring", "topology"), Topology)

    @operation
    def add_peer(self, addr: str) -> Call[Ok]:
        return Call("POST", _path("ring"), Ok, Peer(addr))

    @operation
    def remove_peer(self, addr: str) -> Call[Ok]:
        return Call("DELETE", _path("ring"), Ok, query=Peer(addr))
