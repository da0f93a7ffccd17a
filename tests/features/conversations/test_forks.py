import uuid

import pytest

from tests.support.acting import answer, open_decisions, results
from tests.support.applications import WEATHER, fork, give_result, order, refused, seen
from tests.support.node import TENANT, eventually, kinds, ok, payloads
from tests.support.release import CURRENT


def patch(node, session, **body):
    return node.http.patch(f"/v1/sessions/{session}", json=body)


def test_a_title_and_metadata_are_replaced_apart_and_a_given_title_stays(app):
    session = app.a.session(metadata={"plan": "free", "old": "x"})
    assert ok(patch(app.b, session, title="Mine"))["metadata"] == {"plan": "free", "old": "x"}
    app.a.ask(session, "hello")
    view = ok(patch(app.b, session, metadata={"plan": "pro\0"}))
    assert (view["title"], view["metadata"]) == ("Mine", {"plan": "pro\0"})
    assert ok(patch(app.a, session, metadata={"plan": "pro\0"})) == view
    refused(patch(app.a, session, title="x" * 257, metadata={}), "title")
    assert ok(app.a.get(f"/v1/sessions/{session}")) == view


def test_a_fork_has_the_history_so_far_and_then_goes_its_own_way(app):
    source = app.a.session(user="u", instructions="Call her Ada.", metadata={"k": "v"})
    app.a.ask(source, order("act", name="once"))
    through = len(app.a.events(source)) - 1  # the last reply
    app.a.ask(source, "later")
    usage = ok(app.a.get(f"/v1/tenants/{TENANT}/usage"))["totals"]

    copy = fork(app.b, source, throughSeq=through)
    assert app.a.events(copy) == app.a.events(source)[: through + 1]
    assert ok(app.a.get(f"/v1/tenants/{TENANT}/usage"))["totals"] == usage
    view = ok(app.a.get(f"/v1/sessions/{copy}"))
    assert (view["forkedFrom"], view["user"], view["metadata"]) == (source, "u", {"k": "v"})

    ok(app.a.http.delete(f"/v1/sessions/{source}"), 204)
    app.a.ask(copy, "other")
    assert seen(app.model)[-2:] == ["the tool said: did once", "other"]
    assert app.model.requests[-1].system.endswith("Call her Ada.")
    assert len(app.acting.keys("once")) == 1
    second = fork(app.a, copy)
    ok(app.a.http.delete(f"/v1/sessions/{second}"), 204)
    assert app.a.ask(copy, "still here")["reply"] == "re: still here"


def test_a_fork_of_a_waiting_run_inherits_no_decision_and_no_call(app):
    source = app.a.session()
    text = "\n".join([order("risk", name="forked"), order("weather")])
    [call] = app.a.ask(source, text, tools=[WEATHER])["toolCalls"]
    app.a.say(source, "queued")

    events = app.b.events(copy := fork(app.b, source))
    assert [each["isError"] for each in payloads(events, "tool.result")] == [True, True]
    assert not any(kind.startswith("decision.") for kind in kinds(events))
    assert ok(app.b.get(f"/v1/sessions/{copy}/decisions"))["decisions"] == []
    ok(give_result(app.b, copy, call["id"], "rain"), 409)
    app.b.ask(copy, "next")
    assert seen(app.model)[-2:] == ["queued", "next"]

    ok(answer(app.a, open_decisions(app.a, source)[0]))
    ok(give_result(app.a, source, call["id"], "rain"))
    assert sorted(results(app.a.settled(source))) == ["did forked", "rain"]
    assert len(app.acting.keys("forked")) == 1


def test_a_fork_at_any_event_takes_another_turn_and_verifies(app):
    source = app.a.session(messages=[{"role": "user", "text": "imported"}])
    app.a.ask(source, order("risk", name="any"))
    ok(answer(app.a, open_decisions(app.a, source)[0]))
    app.a.settled(source)
    app.a.ask(source, "edited", replaceSeq=app.a.ask(source, "typo")["seq"])
    for through in range(len(app.a.events(source)) + 1):
        copy = fork(app.a, source, throughSeq=through)
        assert app.b.ask(copy, "next")["reply"] == "re: next"
        assert not {"typo", "edited"} <= set(seen(app.model))
    assert len(app.acting.keys("any")) == 1
    output = CURRENT.run("keeld", "verify", "--config", app.a.file, env=app.a.env)
    assert "with a problem: 0" in output


def test_a_fork_at_a_question_can_answer_it(app):
    app.a.ask(source := app.a.session(), "why?")
    copy = fork(app.a, source, throughSeq=1)
    ok(app.a.post(f"/v1/sessions/{copy}/run"), 202)
    eventually(lambda: kinds(app.a.events(copy)).count("run.finished") == 2)
    assert seen(app.model) == ["why?"]


def test_a_fork_that_is_sent_again_is_made_once(app):
    app.a.ask(source := app.a.session(), "one")
    copy = fork(app.a, source, sessionId=str(uuid.uuid4()))
    app.a.ask(source, "two")
    assert fork(app.b, source, sessionId=copy) == copy
    assert len(app.a.events(copy)) == 3


@pytest.mark.parametrize("through", [4, -1])
def test_a_bad_fork_is_refused_and_makes_nothing(app, through):
    app.a.ask(source := app.a.session(), "one")
    path, id = f"/v1/sessions/{source}/fork", str(uuid.uuid4())
    refused(app.a.post(path, json={"throughSeq": through, "sessionId": id}), "throughSeq")
    ok(app.a.get(f"/v1/sessions/{id}"), 404)
    refused(app.a.post(path, json={"sessionId": app.a.session()}), "sessionId", 409)


def test_a_fork_does_not_revive_an_input_that_was_cancelled_in_the_queue(app):
    app.a.ask(source := app.a.session(), order("risk", name="held"))
    queued = app.a.say(source, "delete everything")
    ok(app.a.post(f"/v1/sessions/{source}/cancel", json={"runId": queued["runId"]}))
    ends = payloads(app.b.events(copy := fork(app.b, source)), "run.finished")
    assert [end["stopReason"] for end in ends] == ["forked", "cancelled"]
    app.a.ask(copy, "hi")
    assert seen(app.model)[-1] == "hi" and "delete everything" not in seen(app.model)
