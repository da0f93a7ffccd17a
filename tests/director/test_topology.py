"""The verdict on a set of views."""

from msgspec.structs import replace

from keeld.control.director.topology import verdict
from keeld.wire.director import Replica, RingMember, RingStatus, Tombstone

A, B, C = RING = [f"192.0.2.{n}:9102" for n in (1, 2, 3)]


def view(me, ring=RING, seqs=None, dead=(), hash="1a2b3c4d"):
    members = [
        RingMember(
            addr=addr,
            index=index,
            is_self=addr == me,
            left=ring[index - 1] if len(ring) > 1 else None,
            right=ring[(index + 1) % len(ring)] if len(ring) > 1 else None,
            seq=(seqs or {}).get(addr),
            link=None,
        )
        for index, addr in enumerate(ring)
    ]
    tombstones = [Tombstone(addr, "1m5s") for addr in dead]
    return RingStatus(
        addr=me, size=len(ring), members=members, tombstones=tombstones, backend_set_hash=hash
    )


def judge(*views, silent=()):
    replicas = [Replica(each.addr, True, each) for each in views]
    return verdict(views[0], replicas + [Replica(addr, False, error="gone") for addr in silent])


def found(topology):
    return {(issue.severity, issue.type) for issue in topology.issues}


def test_views_that_agree_are_healthy_at_any_size():
    for size in (1, 2, 3):
        topology = judge(*(view(addr, RING[:size]) for addr in RING[:size]))
        assert (topology.healthy, topology.issues) == (True, [])


def test_a_silent_member_is_reported_and_stays_listed():
    topology = judge(view(A), view(B), silent=[C])
    assert (topology.healthy, found(topology)) == (False, {("error", "peer-unreachable")})
    assert C in topology.issues[0].detail
    assert [replica.addr for replica in topology.replicas] == RING


def test_a_backend_set_is_held_against_the_queried_nodes():
    topology = judge(view(A, hash="00000001"), view(B), view(C))
    assert (topology.healthy, found(topology)) == (False, {("error", "backend-set-divergence")})
    assert len(topology.issues) == 2


def test_a_member_that_one_view_lacks_shows_in_size_and_edges():
    topology = judge(view(A), view(B, [A, B]), view(C))
    assert found(topology) == {("error", "view-size-mismatch"), ("error", "asymmetric-edge")}


def test_an_edge_that_is_not_returned_is_found_from_either_side():
    for side in ("left", "right"):
        odd = view(B)
        odd.members[1] = replace(odd.members[1], **{side: None})
        topology = judge(view(A), odd, view(C))
        assert (topology.healthy, found(topology)) == (False, {("error", "asymmetric-edge")})


def test_a_tombstone_counts_only_if_someone_has_it_as_a_member():
    assert judge(view(A, [A, B], dead=[C]), view(B, [A, B])).healthy
    assert ("error", "tombstone-divergence") in found(judge(view(A, [A, B], dead=[C]), view(B)))


def test_lag_is_only_a_warning():
    topology = judge(view(A, seqs={A: 7}), view(B, seqs={A: 6}), view(C))
    assert (topology.healthy, found(topology)) == (True, {("warn", "seq-lag")})
    assert [issue.detail for issue in topology.issues] == [
        f"{B} has heard {A} at 6 of 7",
    ]
