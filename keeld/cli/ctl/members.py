"""Finds every node of a ring through one of them, and asks each how it is."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from keeld.cli.ctl.connection import control_client, control_settings, from_flags
from keeld.cli.ctl.exits import Exit, Failure
from keeld.cli.ctl.refusals import explained
from keeld.cli.ctl.settings import Settings
from keeld.client._director import DirectorClient
from keeld.wire.control import Snapshot
from keeld.wire.director import RingMember, RingStatus, Topology

LOOK_TIMEOUT = 5.0


@dataclass
class Node:
    """Has a snapshot or a problem. Without `control`, it was not even asked."""

    member: RingMember
    control: DirectorClient | None = None
    snapshot: Snapshot | None = None
    problem: Failure | None = None

    @property
    def name(self) -> str:
        return self.member.node or self.member.addr


@dataclass(frozen=True)
class Survey:
    ring: RingStatus
    topology: Topology
    nodes: list[Node]
    absent: list[str]  # backends of keeld nodes that are not in the ring, and were not removed


@contextmanager
def survey() -> Iterator[Survey]:
    """For the running command. The nodes' clients last until the block ends."""
    settings, entries = from_flags(_entries)
    with ExitStack() as clients:
        for client in entries:
            clients.enter_context(client)
        entry, ring = _first_to_answer(entries)
        nodes = [Node(member) for member in ring.members]
        for node in nodes:
            try:
                url = _control_url(node.member, ring, entry.url)
                node.control = clients.enter_context(control_client(DirectorClient, settings, url))
            except ValueError as error:
                node.problem = Failure(str(error), Exit.UNREACHABLE)
        with ThreadPoolExecutor(32) as pool, explained(entry):
            looks = pool.map(_look, nodes)
            absent = [backend.name for backend in entry.backends().backends if backend.dead]
            found = Survey(ring, entry.topology(), list(looks), absent)
        yield found


def _entries(**flags: Any) -> tuple[Settings, list[DirectorClient]]:
    settings = control_settings(**flags)
    if settings.get("insecure"):
        raise ValueError(
            "--insecure would send your credentials to any address that an impostor names; "
            "give the nodes' authority with --ca-file"
        )
    return settings, [control_client(DirectorClient, settings, url) for url in settings.urls]


def _first_to_answer(entries: list[DirectorClient]) -> tuple[DirectorClient, RingStatus]:
    failures = []
    for entry in entries:
        try:
            with explained(entry):
                return entry, entry.ring()
        except Failure as failure:
            failures.append(failure)
    raise failures[0]


def _control_url(member: RingMember, ring: RingStatus, entry_url: str) -> str:
    if member.is_self:
        return entry_url
    if not member.control_url:
        raise ValueError("it has no control listener; set observability.control_api.enabled there")
    host = urlsplit(f"//{member.addr}").hostname
    is_here = _is_loopback(entry_url) and (
        host == urlsplit(f"//{ring.addr}").hostname or _is_loopback(f"//{member.addr}")
    )
    if _is_loopback(member.control_url) and not is_here:
        remedy = f"set observability.control_api.address there to {host}"
        if _is_loopback(f"//{member.addr}"):
            remedy = "run keelctl on that host, with a loopback --control-url"
        raise ValueError(
            f"its control listener is at {member.control_url}, "
            f"which only its own host reaches; {remedy}"
        )
    return member.control_url


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _look(node: Node) -> Node:
    if control := node.control:
        try:
            with explained(control):
                seen = control.snapshot(LOOK_TIMEOUT)
            if seen.node != node.member.node:
                problem = f"{control.url} leads to the node {seen.node}; give each its own port"
                raise Failure(problem, Exit.UNREACHABLE)
            node.snapshot = seen
        except Failure as failure:
            node.problem = failure
    return node
