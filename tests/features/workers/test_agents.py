"""Agents that are a worker's functions."""

import json
import signal

import openai
import pytest

from tests.support.acting import answer, open_decisions, parked, results
from tests.support.applications import order
from tests.support.fronts import APPROVALS, sdk
from tests.support.mock_model import Fail, Gate, Say
from tests.support.node import ADMIN, eventually, kinds, ok, payloads, replies


def begin(node, text):
    session = node.session(agent="support", user="ann")
    node.say(session, text)
    return session


def decide(node, session, **body):
    [decision] = eventually(lambda: open_decisions(node, session))
    parked(node, session)
    ok(answer(node, decision, **body))
    return decision


def reply(node, session):
    events = node.settled(session)
    assert events[-1]["payload"]["status"] == "done", events[-1]
    return replies(events)[-1]


def failure(node, session):
    return payloads(node.settled(session), "run.finished")[-1]["error"]


def test_state_and_history_last_from_run_to_run(app):
    session = begin(app.a, "count")
    app.b.say(session, "count")
    assert json.loads(reply(app.a, session)) == {"n": 2, "user": "ann", "history": 2}


def test_each_wait_parks_the_run_and_no_step_is_repeated(app):
    session = begin(app.a, "waits a1")
    assert decide(app.b, session)["prompt"] == "Refund?"
    assert decide(app.a, session, text="because")["prompt"] == "Why?"
    assert reply(app.a, session) == "5 because re: hello" and app.shop.count("a1") == 1


def test_a_front_asks_for_the_approval(app):
    with sdk(app.a) as client:
        asked = client.responses.create(model="support", input="waits a2", tools=[APPROVALS])
        denial = {"type": "mcp_approval_response", "approve": False}
        denial["approval_request_id"] = asked.output[-1].id
        fields = {"input": [denial], "previous_response_id": asked.id, "tools": [APPROVALS]}
        assert client.responses.create(model="support", **fields).output_text == "denied"


def test_a_replay_keeps_the_order_of_a_race_and_raises_the_same_exception(app):
    session = begin(app.a, "race a3")
    decide(app.a, session)
    assert reply(app.a, session) == "a3-quick a3-slow none-a3"
    assert [app.shop.count(each) for each in ("a3-quick", "a3-slow", "none-a3")] == [1, 1, 1]


def test_changed_code_fails_the_run_before_any_side_effect(app):
    session = begin(app.a, "changes a4")
    parked(app.a, session)
    app.shop.free("a4")
    decide(app.a, session)
    assert "step 1, find, but for pay" in failure(app.a, session) and not app.shop.count("a4-new")


def test_model_calls_are_recorded_streamed_and_counted_and_their_key_expires(app):
    gate, before = Gate(), len(app.model.requests)
    app.model.script(Say("one", gate=gate, usage=(10, 1)), Say("two", gate=gate, usage=(20, 2)))
    session = app.a.session(agent="support")
    with app.b.stream(session, partials=1) as frames:
        app.a.say(session, "models 2")
        deltas = (frame["payload"].get("delta") for frame in frames if frame["kind"] == "partial")
        assert next(filter(None, deltas)) in ("one", "two")
        gate.open()
    decide(app.a, session)
    assert reply(app.a, session) == "one two" and len(app.model.requests) == before + 2
    assert app.a.events(session)[-1]["payload"]["tokens"]["input"] == 30
    key = (app.shop.folder / "key").read_text()
    for node in app.nodes:
        stale = openai.OpenAI(base_url=f"{node.url}/worker/openai/v1", api_key=key)
        with stale, pytest.raises(openai.AuthenticationError):
            stale.responses.create(model="mock", input="hello")


def test_an_approval_that_is_not_awaited_approves_nothing(app):
    assert "needs `await`" in failure(app.a, begin(app.a, "forgets a8"))
    decide(app.a, session := begin(app.a, "gathers"))
    assert reply(app.a, session) == "[true,null]" and not app.shop.count("a8")


def test_more_blocking_steps_than_the_loop_has_threads(app):
    assert reply(app.a, begin(app.a, "threads")) == "40"


def test_a_wait_in_a_race_does_not_park_work_that_is_between_steps(app):
    session = begin(app.a, "deadline 3600")
    decide(app.a, session)
    assert reply(app.a, session) == '["re: hi","re: hi"]'


def test_a_model_call_that_lost_a_race_need_not_be_replayed(app):
    app.model.script(Say("late", gate=(gate := Gate())))
    session = begin(app.a, "deadline 2")
    eventually(lambda: open_decisions(app.a, session))
    gate.open()
    decide(app.a, session)
    assert reply(app.a, session) == "too late"


def test_a_drain_does_not_fail_a_step_that_waits_for_the_model(app):
    respond, app.model.respond = app.model.respond, lambda _: Fail(503)
    session = begin(app.a, "nested")
    run = eventually(lambda: (run := app.a.run(session)).get("retrying") and run)
    [owner] = (node for node in app.nodes if node.name == run["node"])
    ok(owner.post("/v1/runtime/drain", json={"mode": "handoff"}, headers=ADMIN))
    eventually(lambda: app.a.run(session)["attempts"] > 1)
    app.model.respond = respond
    ok(owner.post("/v1/runtime/resume", headers=ADMIN))
    assert reply(app.a, session) == "re: hi"


def test_an_exception_or_a_value_past_the_limit_fails_only_that_run(app):
    assert "ValueError: cannot fly" in failure(app.a, begin(app.a, "fly"))
    assert "1,048,576" in failure(app.a, begin(app.a, "fill 1048577"))
    assert reply(app.a, begin(app.a, "fill 1000000")) == "1000000"


def test_a_function_can_be_a_subagent(app):
    session = app.a.session()
    app.a.say(session, order("spawn_subagent", task="fill 3", agent="support"))
    assert results(app.a.settled(session)) == ["3"]


def test_a_cancel_stops_the_function(app):
    session = begin(app.a, "two a5")
    app.shop.wait_held("a5")
    ok(app.b.post(f"/v1/sessions/{session}/cancel"), 202)
    assert app.a.settled(session)[-1]["payload"]["status"] == "cancelled"
    app.shop.free("a5")
    app.a.say(session, "fill 1")
    assert reply(app.a, session) == "1" and not app.shop.count("a5-next")


def test_a_step_whose_result_was_lost_never_runs_again(app):
    session = begin(app.a, "unsafe a6")
    app.shop.wait_held("a6")
    assert app.b.run(session)["phase"] == "worker"
    app.shop.kill()
    parked(app.a, session)
    assert app.a.run(session)["worker"] == "shop"
    app.shop.start()
    assert reply(app.a, session) == "unknown" and app.shop.count("a6") == 1


def test_sigterm_hands_a_run_over_at_its_next_step(app):
    app.shop.wait_connections(2)
    session, old = begin(app.a, "two a7"), app.shop.process
    app.shop.wait_held("a7")
    old.send_signal(signal.SIGTERM)
    app.shop.start()
    app.shop.wait_connections(4)
    app.shop.free("a7")
    assert "a7-next" in reply(app.a, session) and old.wait(30) == 0
    assert kinds(app.a.events(session)).count("step.finished") == 2 and app.shop.count("a7") == 1


def test_a_run_that_ends_before_its_first_step_no_longer_waits_for_its_worker(app):
    app.shop.kill()
    app.shop.wait_connections(0)
    session = begin(app.a, "count")
    parked(app.a, session)
    app.a.say(session, "count", delivery="interrupt")
    eventually(lambda: payloads(app.a.events(session), "run.finished"))
    app.shop.start()
    app.shop.wait_connections(2)
    assert json.loads(reply(app.a, session))["n"] == 1
    assert {each["waiting"] for each in ok(app.a.get("/v1/workers"))["workers"]} == {0}
