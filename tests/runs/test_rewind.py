"""A standby is promoted. Only the commits that it lacks are lost, and everyone is told."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from keeld.events import Partial
from tests.support.acting import Acting, results
from tests.support.kernel import new_session, open_kernels, submit
from tests.support.mock_model import Call, Gate, Say
from tests.support.node import eventually, kinds, ok, replies
from tests.support.postgres import Cluster, url_of_hosts
from tests.support.tenants import HEADER_MODE, Tenant

WENT_BACK = "the database went back"


class Pair:
    def __init__(self, primary, standby):
        self.primary, self.standby = primary, standby
        self.url = url_of_hosts(primary.create_database(), primary, standby)

    def start_lagging(self):
        self.standby.catch_up()
        self.standby.stop_receiving()

    def fail_over(self, node):
        self.primary.stop("immediate")
        self.standby.promote()
        node.wait_ready()
        eventually(lambda: node.get("/v1/ready").is_success)


@pytest.fixture
def pair():
    with Cluster.start() as primary, primary.standby() as standby:
        yield Pair(primary, standby)


def went_back(node):
    return any(each["message"].startswith(WENT_BACK) for each in node.log())


def test_after_lost_turns_every_input_is_answered_and_streams_are_told(pair, make_node, model):
    node = make_node(database=pair.url, providers={"mock": model.provider()}).start()
    node.ask(session := node.session(), "kept")
    pair.start_lagging()
    with node.stream(session) as stream:
        for text in ("lost 1", "lost 2"):
            node.ask(session, text)
        assert [next(stream)["seq"] for _ in range(9)] == list(range(1, 10))
        pair.fail_over(node)
        assert next(stream) == {"seq": 3, "kind": "rewind", "payload": {"lastSeq": 3}}

        node.ask(session, "new 0")
        pair.standby.stop()  # a plain restart does not hide the failover
        pair.standby.resume()
        eventually(lambda: node.post("/v1/sessions").is_success)
        with node.stream(session, {"Last-Event-ID": "9"}) as returning:
            assert [next(returning)["seq"] for _ in range(4)] == [3, 4, 5, 6]
        for n in range(1, 8):
            node.say(session, f"new {n}")
        events = node.settled(session)
        assert [next(stream)["payload"] for _ in events[3:]] == [e["payload"] for e in events[3:]]
    assert replies(events) == ["re: kept", *(f"re: new {n}" for n in range(8))]
    assert not any("lost" in text for _, text in model.requests[-1].messages)
    assert went_back(node)
    assert node.metrics()["store"]["rewinds"] == 1


def test_a_lost_session_never_stands_for_a_new_one(pair, make_node):
    node = make_node(database=pair.url, api=HEADER_MODE).start()
    first, second = Tenant(node), Tenant(node)
    pair.start_lagging()
    lost = [first.at(node).session() for _ in range(40)]  # past what the sequence logs ahead
    pair.fail_over(node)
    new = [
        eventually(lambda: second.post(node, wait=True).is_success) and second.last
        for _ in range(45)
    ]
    for session in lost:
        ok(node.post(f"/v1/sessions/{session}/input", json={"text": "stray"}), 404)
    assert {len(second.at(node).events(session)) for session in new} == {3}


def test_runs_in_flight_go_on_from_what_survived(pair, make_node, model, tmp_path):
    acting = Acting(tmp_path)
    settings = {"providers": {"mock": model.provider()}, "runs": {"lease_ms": 120_000}}
    node = make_node(database=pair.url, **settings, **acting.config).start()
    intact, cut, gone = (node.session() for _ in range(3))
    model.script(Say(calls=[Call("act", {"name": "intact", "hold": True})]))
    node.say(intact, "one")
    eventually(lambda: acting.keys("intact"))
    look = Call("look", {"name": "cut", "hold": True})
    model.script(Say("first", calls=[look], gate=(gate := Gate())), Say("never", gate=Gate()))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(node.ask, cut, "two")
        eventually(lambda: gate.reached)
        pair.start_lagging()
        gate.open()
        eventually(lambda: acting.keys("cut"))
        body = {"text": "three", "wait": True}
        losing = pool.submit(node.post, f"/v1/sessions/{gone}/input", json=body)
        eventually(lambda: len(model.requests) == 3)
        pair.fail_over(node)

        assert waiting.result()["reply"] == "re: two"
        assert "lacks this request" in ok(losing.result(), 503)["error"]
    assert kinds(node.events(cut)) == ["user.message", "assistant.message", "run.finished"]
    assert node.events(gone) == []
    acting.free("intact")
    assert results(node.settled(intact)) == ["did intact"]
    assert node.run(intact)["attempts"] == 1


def test_a_run_waits_again_for_a_client_tool_whose_result_was_lost(pair, make_node, model):
    node = make_node(database=pair.url, providers={"mock": model.provider()}).start()
    model.script(Say(calls=[Call("fetch")]), Say("lost"), Say("kept"))
    tools = [{"name": "fetch", "parameters": {"type": "object"}}]
    [call] = node.ask(session := node.session(), "go", tools=tools)["toolCalls"]
    path = f"/v1/sessions/{session}/tool-results"
    body = {"toolCallId": call["id"], "content": "fetched", "wait": True}
    pair.start_lagging()
    assert ok(node.post(path, json=body))["reply"] == "lost"
    pair.fail_over(node)

    run = node.run(session)
    assert (run["status"], run["toolCalls"]) == ("waiting", [call])
    receipt = ok(node.post(path, json=body))
    assert (receipt["duplicate"], receipt["reply"]) == (False, "kept")


def test_a_standby_that_has_everything_causes_no_alarm(pair, make_node):
    node = make_node(database=pair.url).start()
    node.ask(session := node.session(), "one")
    with node.stream(session) as stream:
        stream.until("run.finished")
        pair.start_lagging()
        pair.fail_over(node)
        eventually(
            lambda: (
                node.post(
                    f"/v1/sessions/{session}/input", json={"text": "two", "requestId": "r"}
                ).is_success
            )
        )
        assert [each["seq"] for each in stream.until("run.finished")] == [4, 5, 6]
    assert not went_back(node)


async def test_word_of_lost_events_does_not_keep_a_stream_reading(database):
    async with open_kernels(database) as [kernel]:
        await submit(kernel, session := await new_session(kernel))
        with kernel.feed.subscribe(session, 0, is_stream=True, tokens=True) as stream:
            kernel.feed.publish_token(session.sid, 7, Partial("assistant.delta", "lost"))
            assert [event.seq for event in await stream.take()] == [1]
            assert [await stream.take() for _ in range(3)] == [[]] * 3
        assert kernel.logs.batcher.items == 1
