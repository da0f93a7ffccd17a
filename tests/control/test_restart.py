"""Changing and restarting a node that is at work."""

import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx

from keeld.pki import Authority
from tests.support.control import RUNTIME, Control
from tests.support.mock_model import MockModel
from tests.support.node import PASSWORD, eventually, ok, payloads, replies
from tests.support.runs import held_run


def loadout(node, session):
    return ok(node.get(f"/v1/sessions/{session}/run/loadout"))


def test_an_attempt_finishes_on_its_generation_and_the_next_run_takes_the_new_one(
    make_node, model, on_model
):
    control = Control()
    node = make_node(agents={"default": {"system_prompt": "old"}}, **on_model, **control.config)
    session, gate = held_run(node.start(), model)
    node.say(session, "still the first run", delivery="guide")
    with MockModel() as other:
        node.configure(
            providers={"mock": other.provider("anthropic")},
            agents={"default": {"system_prompt": "new"}},
            api={"max_streams": 1, "auth": {"password": PASSWORD + "-2"}},
        )
        assert ok(control.post(f"{RUNTIME}/activate"), 202)["active_generation"] == 2
        ok(node.get("/v1/sessions"), 401)
        node.http.headers["Authorization"] += "-2"
        with node.stream(session):
            ok(node.get(f"/v1/sessions/{session}/events/stream"), 429)

        gate.open()
        node.settled(session)
        first = loadout(node, session)
        assert [request.system for request in model.requests] == ["old", "old"]
        node.say(session, "the second run")
        node.settled(session)
        assert [request.system for request in other.requests] == ["new"]
        assert (first["generation"], loadout(node, session)["generation"]) == (1, 2)
        assert first["configHash"] != loadout(node, session)["configHash"]

    node.file.write_text("runs: {lease: 1}")
    assert "runs.lease" in ok(control.post(f"{RUNTIME}/restart"), 409)["error"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        node.configure(api={"port": taken.getsockname()[1]})
        assert "in use" in ok(control.post(f"{RUNTIME}/restart"), 409)["error"]
    assert ok(control.get("/ready")) == {"ready": True, "restart_requested": False}


def test_activations_a_rotation_and_restarts_under_load_fail_no_request(
    make_node, tmp_path, model, on_model
):
    authority = Authority.create(tmp_path / "pki")
    pair = authority.node("a", ["127.0.0.1"])
    tls = {"cert_file": str(pair.cert_file), "key_file": str(pair.key_file)}
    control = Control(tls=tls)
    node = make_node(api={"tls": tls}, **on_model, **control.config)
    node.http.base_url = node.url.replace("http", "https")
    node.start()
    sessions, stop = {node.session(): [] for _ in range(4)}, threading.Event()

    def converse(session, told):
        """No retry but for Retry-After: any error of the connection fails the test."""
        settings = {
            "headers": node.http.headers,
            "verify": False,
            "trust_env": False,
            "timeout": 60,
        }
        with httpx.Client(base_url=node.http.base_url, **settings) as http:
            while not stop.is_set():
                body = {"text": str(uuid.uuid4()), "wait": True}
                while (sent := http.post(f"/v1/sessions/{session}/input", json=body)).is_error:
                    time.sleep(int(sent.headers["retry-after"]) / 10)
                assert sent.json()["reply"] == f"re: {body['text']}"
                told.append(body["text"])
                time.sleep(0.02)

    def progress():
        goal = {session: len(told) + 1 for session, told in sessions.items()}
        eventually(
            lambda: (
                all(len(sessions[session]) >= goal[session] for session in goal)
                or [client.result() for client in clients if client.done()]
            )
        )

    with ThreadPoolExecutor(len(sessions)) as pool:
        clients = [pool.submit(converse, *each) for each in sessions.items()]
        try:
            for number in range(1, 21):
                node.configure(agents={"default": {"system_prompt": f"prompt {number}"}})
                ok(control.post(f"{RUNTIME}/activate", json={"expected_generation": number}), 202)
                progress()
            ok(control.post(f"{RUNTIME}/rollback", json={"target_generation": 20}), 202)
            authority.node("a", ["127.0.0.1"], days=30, renew=True)
            assert ok(control.post(f"{RUNTIME}/reload-certs"), 202)["listeners"] == [
                "api",
                "control",
            ]
            for _ in range(3):
                progress()
                before = ok(control.get(RUNTIME))["started_at_ms"]
                ok(control.post(f"{RUNTIME}/restart"), 202)
                eventually(lambda: ok(control.get(RUNTIME))["started_at_ms"] != before)  # noqa: B023
            progress()
        finally:
            stop.set()
    for client in clients:
        client.result()

    assert (ok(control.get(RUNTIME))["generation"], model.requests[-1].system) == (22, "prompt 19")
    assert len(model.requests) == sum(map(len, sessions.values()))
    for session, told in sessions.items():
        events = node.events(session)
        assert [each["text"] for each in payloads(events, "user.message")] == told
        assert replies(events) == [f"re: {text}" for text in told]
