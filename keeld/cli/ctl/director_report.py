"""The director API's replies as lines for people. Whoever prints a line makes it inert."""

from collections.abc import Iterator

from keeld.cli.layout import table, unix_instant
from keeld.wire.director import (
    BackendView,
    PinView,
    Replica,
    RingMember,
    RingStatus,
    Status,
    Topology,
)


def status(reply: Status) -> Iterator[str]:
    yield from backends(reply.backends)
    yield ""
    yield f"Peers: {', '.join(reply.peers) or 'none'}"


def backends(views: list[BackendView]) -> Iterator[str]:
    if not views:
        return iter(["No backends."])
    rows = [
        (each.name, each.port, each.tag or "-", _state(each), each.vhosts, f"{each.share:.0%}")
        for each in views
    ]
    return table([("BACKEND", "PORT", "TAG", "STATE", "VHOSTS", "SHARE"), *rows])


def pins(views: list[PinView]) -> Iterator[str]:
    if not views:
        return iter(["No pins."])
    rows = [
        (each.hash, each.host, unix_instant(1000 * each.expires_at), "yes" if each.weak else "no")
        for each in views
    ]
    return table([("HASH", "BACKEND", "EXPIRES", "WEAK"), *rows])


def ring(view: RingStatus) -> Iterator[str]:
    yield f"A ring of {view.size}, as {view.addr} sees it. Backend set {view.backend_set_hash}."
    yield ""
    rows = [
        (each.addr, each.node, each.left or "-", each.right or "-", each.seq or "-", _link(each))
        for each in view.members
    ]
    yield from table([("MEMBER", "NODE", "LEFT", "RIGHT", "SEQ", "LINK"), *rows])
    for dead in view.tombstones:
        yield f"{dead.addr} has been gone for {dead.age}"


def topology(reply: Topology) -> Iterator[str]:
    head = ("MEMBER", "NODE", "VERSION", "SIZE", "BACKEND SET", "TOMBSTONES")
    yield from table([head, *map(_replica, reply.replicas)])
    yield ""
    for issue in reply.issues:
        yield f"{issue.severity}: {issue.type}: {issue.detail}"
    for replica in reply.replicas:
        if replica.error:
            yield f"{replica.addr}: {replica.error}"
    yield "The ring is healthy." if reply.healthy else "The ring is not healthy."


def _state(backend: BackendView) -> str:
    reasons = {"dead": backend.dead, "draining": backend.draining, "down": backend.marked_down}
    return ", ".join(name for name, holds in reasons.items() if holds) or "up"


def _link(member: RingMember) -> str:
    if not (link := member.link):
        return "self" if member.is_self else "-"
    since = f" since {link.since:%Y-%m-%dT%H:%M:%SZ}" if link.since else ""
    return f"{link.role}, {link.state}{since}"


def _replica(replica: Replica) -> tuple[object, ...]:
    if not (view := replica.status):
        return replica.addr, "(unreachable)", "-", "-", "-", "-"
    dead = len(view.tombstones)
    return replica.addr, view.node, view.version, view.size, view.backend_set_hash, dead
