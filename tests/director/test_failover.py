"""Rings of real processes that die, freeze, split and restart."""

import signal
import time

from keeld.pki import Authority
from tests.support.load import Load
from tests.support.mock_model import Gate, Say
from tests.support.node import eventually, ok, replies
from tests.support.postgres import sql
from tests.support.ring import in_ring, start_ring, wait_formed

FOR_EVER = {"lease_ms": 600_000}  # so that only the ring can explain a takeover


def held(nodes, model):
    """A run in mid-reply, and the node that owns it."""
    model.script(Say("held back reply", gate=(gate := Gate())))
    session = nodes[0].session()
    nodes[0].say(session, "hello")
    assert gate.reached.wait(30)
    name = nodes[0].run(session)["node"]
    return session, gate, next(node for node in nodes if node.name == name)


def test_a_dead_owner_is_replaced_without_waiting_for_its_lease(make_node, model, on_model):
    nodes = start_ring(make_node, "abc", runs=FOR_EVER, **on_model)
    while len(nodes) > 1:
        session, _, owner = held(nodes, model)
        owner.kill()
        nodes.remove(owner)
        events = nodes[0].settled(session)
        assert (len(events), replies(events)) == (3, ["re: hello"])
        wait_formed(nodes)


def test_neither_suspicion_nor_a_lost_connection_takes_a_run_from_a_live_owner(
    make_node, database, model, on_model
):
    nodes = start_ring(make_node, "ab", runs=FOR_EVER, **on_model)
    session, gate, owner = held(nodes, model)
    [other] = [node for node in nodes if node is not owner]

    owner.signal(signal.SIGSTOP)
    eventually(lambda: ok(other.director("GET", "/ring"))["size"] == 1)
    time.sleep(1.5)  # three times what a takeover would need
    owner.signal(signal.SIGCONT)
    wait_formed(nodes)

    holders = "SELECT pid FROM pg_locks JOIN keeld.nodes ON objid::bigint = key % 4294967296"
    for _ in range(30):
        sql(
            database,
            f"SELECT pg_terminate_backend(pid) FROM ({holders} WHERE name = '{owner.name}') h",
        )
        time.sleep(0.03)
    gate.open()
    assert replies(other.settled(session)) == ["held back reply"]
    assert other.run(session)["attempts"] == 1


def test_a_run_for_a_frozen_node_goes_to_another_before_the_ring_notices(make_node):
    a, b = start_ring(make_node, "ab", runs=FOR_EVER)
    session = a.session()
    ok(a.director("POST", f"/users/{session}/move", json={"backend": b.backend}))
    b.signal(signal.SIGSTOP)
    assert a.ask(session, "hello")["reply"] == "echo: hello"
    assert a.run(session)["node"] == "a"


def test_five_nodes_form_one_ring_and_answer_everything_once_while_it_is_split(make_node, tmp_path):
    # Each half has its own authority. Once they stop trusting each other, no new link crosses.
    halves = [Authority.create(tmp_path / name) for name in ("left", "right")]
    each = {}
    for name, authority in zip("abcde", [halves[0]] * 2 + [halves[1]] * 3, strict=True):
        pair, trusted = authority.node(name, ["127.0.0.1"]), tmp_path / f"{name}.trusted"
        files = {"cert_file": pair.cert_file, "key_file": pair.key_file, "ca_file": trusted}
        each[name] = {"director": {"tls": {key: str(path) for key, path in files.items()}}}

    def trust(nodes, *authorities):
        for node in nodes:
            pem = "".join(authority.cert_file.read_text() for authority in authorities)
            (tmp_path / f"{node.name}.trusted").write_text(pem)
            if node.process:
                before = node.metrics()["generation"]["active"]
                node.signal(signal.SIGHUP)
                eventually(lambda: node.metrics()["generation"]["active"] > before)  # noqa: B023

    nodes = in_ring(make_node, "abcde", each)
    left, right = nodes[:2], nodes[2:]
    trust(nodes, *halves)
    for node in [node.spawn() for node in nodes]:
        node.wait_ready()
    wait_formed(nodes)
    with Load(nodes) as load:
        load.progress()
        trust(left, halves[0])
        trust(right, halves[1])
        for node in left:  # which ends the links that they have
            node.kill()
            node.start()
        wait_formed(left)
        wait_formed(right)
        load.progress(10)
        trust(nodes, *halves)
        wait_formed(nodes)
        load.progress()
    load.check()


def test_a_rolling_restart_under_load_loses_and_doubles_nothing(make_node, model, on_model):
    nodes = start_ring(make_node, "abc", runs=FOR_EVER, **on_model)
    model.respond = lambda request: Say(f"re: {request.last_text}", delay=0.02)
    with Load(nodes) as load:
        for node in nodes:
            load.progress()
            node.signal(signal.SIGUSR2)
            eventually(lambda: [r["message"] for r in node.log()].count("ready") == 2)  # noqa: B023
            wait_formed(nodes)
        load.progress()
    load.check("re: ")
    assert len(model.requests) == sum(map(len, load.told.values()))
