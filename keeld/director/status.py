"""One member's view of the ring, as it is reported."""

from datetime import UTC, datetime, timedelta

from keeld.config.live import Live
from keeld.director.machine import Ring
from keeld.director.member import ring_order
from keeld.wire.director import Link, RingMember, RingStatus, Tombstone


def describe(ring: Ring, backend_set_hash: str, live: Live, now: float) -> RingStatus:
    members = sorted(ring.members(), key=lambda member: ring_order(member.addr))
    size = len(members)
    return RingStatus(
        addr=ring.me.addr,
        size=size,
        members=[
            RingMember(
                addr=member.addr,
                index=index,
                is_self=member.addr == ring.me.addr,
                left=members[index - 1].addr if size > 1 else None,
                right=members[(index + 1) % size].addr if size > 1 else None,
                seq=ring.watermark(member.addr),
                link=_link(ring, member.addr, now),
                node=member.node,
                version=member.version,
                control_url=member.control_url or None,
            )
            for index, member in enumerate(members)
        ],
        tombstones=[Tombstone(addr, _duration(age)) for addr, age in ring.tombstones(now)],
        backend_set_hash=backend_set_hash,
        node=ring.me.node,
        version=ring.me.version,
        config_hash=live.generation.hash,
        generation=live.generation.number,
        in_flight_runs=live.attempts.total(),
    )


def _link(ring: Ring, addr: str, now: float) -> Link | None:
    if (state := ring.link_state(addr, now)) is None:
        return None
    role, connected_for = state
    if connected_for is None:
        return Link(role, "reconnecting", None)
    since = datetime.now(UTC) - timedelta(seconds=connected_for)
    return Link(role, "connected", since.replace(microsecond=0))


def _duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return (f"{hour}h" if hour else "") + (f"{minute}m" if minutes else "") + f"{second}s"
