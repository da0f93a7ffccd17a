import signal
import socket

from tests.support.mock_model import Fail
from tests.support.node import ADMIN, PASSWORD, eventually, kinds, ok, payloads, replies
from tests.support.runs import held_run


def drain(node, mode, **body):
    return node.post("/v1/runtime/drain", json={"mode": mode, **body}, headers=ADMIN)


def test_a_handoff_ends_streams_and_keeps_input_for_later(make_node):
    node = make_node().start()
    session = node.session()
    with node.stream(session) as stream:
        node.ask(session, "before")
        status = ok(drain(node, "handoff"))
        frames = list(stream)
    assert (status["draining"], status["claiming"], status["drainMode"]) == (True, False, "handoff")
    assert kinds(frames) == ["user.message", "assistant.message", "run.finished", "drain"]
    assert frames[-1]["payload"]["retry_after_ms"] > 0
    assert ok(node.get("/v1/ready"), 503)["draining"] is True
    ok(node.get(f"/v1/sessions/{session}/events/stream"), 503)
    ok(drain(node, "handoff"), 409)

    doomed = node.session()
    for text in ("one", "two"):
        node.say(doomed, text)
    assert ok(node.post(f"/v1/sessions/{doomed}/cancel"))["status"] == "cancelled"
    assert [p["inputSeqs"] for p in payloads(node.events(doomed), "run.finished")] == [[1], [2]]

    ok(node.post(f"/v1/sessions/{doomed}/run"), 202)
    assert node.say(doomed, "guide", delivery="guide")["runId"] != node.run(doomed)["runId"]

    node.say(session, "during")
    assert node.run(session)["status"] == "pending"
    assert ok(node.post("/v1/runtime/resume", headers=ADMIN))["claiming"] is True
    assert replies(node.settled(session)) == ["echo: before", "echo: during"]

    ok(drain(node, "handoff"))
    ok(drain(node, "shutdown"))
    assert node.process.wait(30) == 0


def test_sigterm_lets_a_call_finish_and_refuses_new_input(make_node, model, on_model):
    node = make_node(**on_model).start()
    session, gate = held_run(node, model)
    node.say(session, "queued")
    node.signal(signal.SIGTERM)
    eventually(lambda: node.get("/v1/ready").status_code == 503)
    refused = node.post(f"/v1/sessions/{session}/input", json={"text": "late"})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    gate.open()
    assert node.process.wait(30) == 0
    assert len(model.requests) == 1
    assert replies(node.start().settled(session)) == ["held back reply", "re: queued"]


def test_runs_move_at_a_step_boundary_or_else_at_the_deadline(start_nodes, model, on_model):
    a, b = start_nodes("ab", runs={"lease_ms": 600_000}, **on_model)
    model.script(Fail(429, retry_after=300))
    pausing = a.session()
    a.say(pausing, "pausing")
    eventually(lambda: model.requests)
    streaming, gate = held_run(a, model)

    ok(drain(a, "handoff", deadlineMs=600_000))
    assert replies(b.settled(pausing)) == ["re: pausing"]
    assert b.run(streaming)["node"] == "a"

    ok(drain(a, "shutdown", deadlineMs=50))
    assert replies(b.settled(streaming)) == ["re: hello"]
    assert gate.abandoned.wait(30)
    assert a.process.wait(30) == 0


def test_a_second_signal_hurries_and_a_waiting_client_is_answered(make_node, model, on_model):
    node = make_node(runs={"drain_ms": 600_000}, **on_model).start()
    session, _ = held_run(node, model)
    with socket.create_connection(("127.0.0.1", node.port)) as waiting:
        body = b'{"text": "patient", "wait": true}'
        waiting.sendall(head("POST", f"/v1/sessions/{session}/input", len(body)) + body)
        eventually(lambda: len(node.events(session)) == 2)
        node.signal(signal.SIGINT)
        eventually(lambda: node.get("/v1/ready").status_code == 503)
        node.signal(signal.SIGINT)
        assert b'"runStatus":"pending"' in waiting.makefile("rb").read()
    assert node.process.wait(30) == 0
    assert replies(node.start().settled(session)) == ["re: hello", "re: patient"]


def test_a_client_that_stops_reading_holds_up_neither_others_nor_the_exit(make_node):
    node = make_node().start()
    session = node.session()
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.connect(("127.0.0.1", node.port))
        deaf.sendall(head("GET", f"/v1/sessions/{session}/events/stream?partials=1"))
        with node.stream(session) as stream:
            for _ in range(12):  # far more than the sockets between the two can hold
                node.say(session, "x" * 500_000)
                assert len(stream.until("run.finished")) == 3
        assert node.stop() == 0


def head(method, path, length=0):
    headers = f"Host: x\r\nAuthorization: Bearer {PASSWORD}\r\nContent-Length: {length}"
    return f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()
