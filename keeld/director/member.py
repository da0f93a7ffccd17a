"""A member of the ring, as the others know it."""

from ipaddress import ip_address

from msgspec import Struct

from keeld.config.values import Address
from keeld.director.facts import Clock, Key, Label


class Member(Struct, frozen=True):
    addr: Label  # of its ring port: `ip:port`, or `[ip]:port`
    incarnation: Clock  # higher after each restart, and when it refutes its own death
    key: Key  # of its process, which the database knows by the same number
    node: Label = ""
    control_url: Label = ""
    version: Label = ""


def join(ip: str, port: int) -> str:
    return Address(ip).with_port(port)


def split(addr: str) -> tuple[str, int]:
    host, _, port = addr.rpartition(":")
    return host.strip("[]"), int(port)


def ring_order(addr: str) -> tuple[int, int, int]:
    host, port = split(addr)
    ip = ip_address(host)
    if not 0 <= port <= 65535:
        raise ValueError(f"{port} is not a port")
    return ip.version, int(ip), port
