"""Where runs go in a ring of real processes: two in the pool `gpu`, one outside, one director."""

import itertools

import pytest

from tests.support.mock_model import Call, Gate, MockModel, Say
from tests.support.node import ADMIN, TENANT, eventually, kinds, ok, payloads, replies
from tests.support.ring import start_ring

_names = (f"user-{number}" for number in itertools.count())


class Ring:
    def __init__(self, nodes, model):
        self.a, self.b, self.c, self.pure = self.nodes = nodes
        self.model = model

    def operate(self, path, **body):
        """Ask one node, and wait until all agree on the backends."""
        ok(self.pure.director("POST", path, json=body or None))
        eventually(lambda: ok(self.a.director("GET", "/ring/topology"))["healthy"])

    def home(self, key, asked=None):
        port = ok((asked or self.a).director("GET", "/map", params={"user": key}))["port"]
        return next(node for node in self.nodes if node.port == port)

    def user_at(self, node):
        """A new session whose user maps to that node, and its routing key."""
        user = next(name for name in _names if self.home(f"{name}@{TENANT}") is node)
        return self.a.session(user=user), f"{user}@{TENANT}"

    def runner(self, session, through=None):
        (through or self.pure).ask(session, "where?")
        return self.a.run(session)["node"]

    def set_pool(self, pool):
        ok(self.a.put(f"/v1/tenants/{TENANT}/config", json={"pool": pool}, headers=ADMIN))


@pytest.fixture(scope="module")
def shared(make_shared_node, tmp_path_factory):
    # The ranks are half a second apart, which a node on a crowded test machine can miss.
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text("from keeld.runs import router\nrouter.PROMPTLY = 20\n")
    gpu = {"director": {"tag": "gpu"}}
    each = {"a": gpu, "b": gpu, "pure": {"director": {"register": False}}}
    with MockModel() as model:
        config = {"providers": {"mock": model.provider()}, "env": {"PYTHONPATH": str(site)}}
        yield Ring(start_ring(make_shared_node, ["a", "b", "c", "pure"], each, **config), model)


@pytest.fixture
def ring(shared):
    yield shared
    shared.set_pool(None)
    for node in (shared.a, shared.b, shared.c):
        shared.operate(f"/backends/{node.backend}/up")


def held_in_a_tool_exchange(ring, session):
    """A run that will reach a step boundary when the gate opens."""
    ring.model.script(Say("let me look", calls=[Call("missing")], gate=(gate := Gate())))
    ring.pure.say(session, "hello")
    assert gate.reached.wait(30)
    return gate


def test_a_run_goes_where_its_key_maps_through_whichever_node(ring):
    for home in (ring.a, ring.b, ring.c):
        session, key = ring.user_at(home)
        assert {ring.runner(session, through) for through in ring.nodes} == {home.name}
        assert ok(home.get(f"/v1/sessions/{session}"))["routingKey"] == key
    assert not any(ring.pure.metrics()["runs"]["attempts"].values())


def test_tokens_reach_a_stream_on_another_node(ring):
    session, _ = ring.user_at(ring.a)
    ring.model.script(Say("one two three", gate=(gate := Gate())))
    with ring.c.stream(session, partials=1) as stream:
        ring.b.say(session, "hello")
        frames = stream.until("partial")
        gate.open()
        frames += stream.until("run.finished")
    assert kinds(frames)[:2] == ["user.message", "partial"]
    assert "one two three".startswith("".join(p["delta"] for p in payloads(frames, "partial")))
    assert replies(frames) == ["one two three"]


def test_the_pool_comes_first_then_other_nodes_then_those_marked_down(ring):
    session, _ = ring.user_at(ring.c)
    assert ring.runner(session) == "c"
    ring.set_pool("gpu")
    assert ring.runner(session, through=ring.a) in ("a", "b")
    for node in (ring.a, ring.b):
        ring.operate(f"/backends/{node.backend}/down")
    assert ring.runner(session, through=ring.a) == "c"
    ring.operate(f"/backends/{ring.c.backend}/down")
    assert ring.runner(session) in ("a", "b", "c")


def test_down_lets_an_attempt_finish_and_up_brings_its_user_back(ring):
    session, _ = ring.user_at(ring.a)
    gate = held_in_a_tool_exchange(ring, session)
    ring.operate(f"/backends/{ring.a.backend}/down")
    gate.open()
    ring.a.settled(session)
    assert (ring.a.run(session)["node"], ring.a.run(session)["attempts"]) == ("a", 1)
    assert ring.runner(session) != "a"
    ring.operate(f"/backends/{ring.a.backend}/up")
    assert ring.runner(session) == "a"


def test_flush_moves_an_attempt_at_its_next_step_and_tells_streams_to_reconnect(ring):
    session, _ = ring.user_at(ring.a)
    gate = held_in_a_tool_exchange(ring, session)
    with ring.a.stream(session) as here, ring.pure.stream(session) as elsewhere:
        ring.operate(f"/backends/{ring.a.backend}/flush")
        assert kinds(here) == kinds(elsewhere) == ["user.message", "drain"]
    gate.open()
    assert payloads(ring.a.settled(session), "run.finished")[0]["turns"] == 2
    assert ring.a.run(session)["node"] != "a"


def test_move_takes_a_run_along_and_kick_ends_only_that_users_streams(ring):
    session, key = ring.user_at(ring.a)
    other, _ = ring.user_at(ring.a)
    gate = held_in_a_tool_exchange(ring, session)
    ring.operate(f"/users/{key}/move", backend=ring.c.backend)
    eventually(lambda: all(ring.home(key, asked) is ring.c for asked in ring.nodes))
    gate.open()
    ring.a.settled(session)
    assert (ring.a.run(session)["node"], ring.a.run(session)["attempts"]) == ("c", 2)

    with ring.b.stream(session, after=99) as kicked, ring.b.stream(other) as spared:
        ring.operate(f"/users/{key}/kick")
        assert kinds(kicked) == ["drain"]
        ring.b.say(other, "still here")
        assert replies(spared.until("run.finished")) == ["re: still here"]
    eventually(lambda: ring.home(key, ring.pure) is ring.a)
