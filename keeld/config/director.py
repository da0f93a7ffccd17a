"""The keys of the `director` section."""

from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from keeld.config.values import LOOPBACK, Address, Millis, Mistake, Network, Port, Secret, Section

Peer = Annotated[
    str,
    Meta(
        pattern=r"^(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):[0-9]{1,5}\Z",
        description="a host and port, such as 192.0.2.1:9102",
    ),
]
Tag = Annotated[
    str, Meta(pattern=r"^[^\x00-\x1f|]{0,64}\Z", description="at most 64 characters, without |")
]


class RingTls(Section, frozen=True):
    cert_file: Path
    key_file: Path
    ca_file: Path
    crl_file: Path | None = None


class DirectorApi(Section, frozen=True):
    address: Address = LOOPBACK
    port: Port = 9103
    token: Secret | None = None
    allowed_nets: tuple[Network, ...] = (
        Network(ip_network("127.0.0.0/8")),
        Network(ip_network("::1")),
    )

    def __post_init__(self) -> None:
        if self.token and not self.token.value:
            raise Mistake("token", "empty; give a token, or leave the key out to have one made")


class Director(Section, frozen=True):
    address: Address = LOOPBACK
    port: Port = 9102
    peers: tuple[Peer, ...] = ()
    tls: RingTls | None = None
    register: bool = True
    tag: Tag = ""
    vhosts: Annotated[int, Meta(ge=1, le=10_000, description="a number from 1 to 10000")] = 100
    pin_ttl_ms: Millis = 900_000
    tombstone_ms: Millis = 600_000
    api: DirectorApi = DirectorApi()

    def __post_init__(self) -> None:
        if ip_address(self.address).is_unspecified:
            raise Mistake("address", "a wildcard; give the address by which peers reach this node")
        if not self.address.is_loopback and not self.tls:
            raise Mistake("tls", "missing; a ring off loopback needs certificates from `keeld pki`")
        for peer in self.peers:
            if not 0 < int(peer.rpartition(":")[2]) < 65536:
                raise Mistake("peers", f"{peer} has no port from 1 to 65535")
