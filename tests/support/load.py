"""Steady conversations over several nodes, and the check that each turn happened once."""

import itertools
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx

from tests.support.node import eventually, payloads, replies


class Load:
    """Each client posts to the nodes in turn, and repeats a request until one takes it."""

    def __init__(self, nodes, clients=6):
        self._nodes = nodes
        self._stop = threading.Event()
        self.told = {nodes[0].session(user=f"user-{n}"): [] for n in range(clients)}

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(self.told))
        self._clients = [self._pool.submit(self._converse, *each) for each in self.told.items()]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def _converse(self, session, told):
        nodes = itertools.cycle(self._nodes)
        while not self._stop.wait(0.02):
            text = str(uuid.uuid4())
            body = {"text": text, "requestId": text, "wait": True}
            deadline = time.monotonic() + 60
            while not self._is_answered(next(nodes), session, body):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            told.append(text)

    def _is_answered(self, node, session, body):
        try:
            sent = node.post(f"/v1/sessions/{session}/input", json=body)
        except httpx.TransportError:
            return False
        assert sent.status_code in (200, 201, 503), sent.text
        return sent.json().get("runStatus") == "done"

    def progress(self, turns=3):
        goal = {session: len(told) + turns for session, told in self.told.items()}
        eventually(
            lambda: (
                all(len(self.told[session]) >= goal[session] for session in goal)
                or [client.result() for client in self._clients if client.done()]
            ),
            timeout=60,
        )

    def check(self, prefix="echo: "):
        for session, told in self.told.items():
            events = self._nodes[0].events(session)
            assert [each["text"] for each in payloads(events, "user.message")] == told
            assert replies(events) == [prefix + text for text in told]
            assert len(payloads(events, "run.finished")) == len(told)
