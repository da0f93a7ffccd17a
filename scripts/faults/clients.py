"""A mixed load over plain HTTP, which writes down all that it is told."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import httpx2 as httpx

from scripts.faults.fronts import FrontTurn, take_turn
from tests.support.node import PASSWORD, Frames

Json = dict[str, Any]

TALKERS = 8
FRONT_TALKERS = 2
TURNS_IN_A_SESSION = 12
PATIENCE = 120.0  # for one turn, through any number of faults
AGENTS = ["default", "default", "default", "function"]  # the last is the worker's
VERBS = ["say", "say", "act", "act", "risk", "spawn", "nap", "fetch"]
MANNERS = ["wait", "stream", "queue", "guide", "fork"]
STOPPING_MANNERS = ["cancel", "cancel", "edit", "edit", "interrupt"]
FETCH = {"name": "fetch", "parameters": {"type": "object"}}  # the tool that the clients run


@dataclass
class Told:
    sessions: list[str] = field(default_factory=list)
    inputs: list[tuple[str, str, Json]] = field(default_factory=list)  # session, text, receipt
    frames: dict[str, list[tuple[int, str, Json]]] = field(default_factory=dict)
    connected_at: dict[str, set[int]] = field(default_factory=dict)  # each stream's last seq then
    rewinds: int = 0
    returned_to: set[str] = field(default_factory=set)  # sessions that asked for a tool again
    missing: set[str] = field(default_factory=set)  # sessions for which a request got a 404
    missing_decisions: set[str] = field(default_factory=set)
    answers: list[tuple[str, str, str]] = field(default_factory=list)  # session, decision, option
    cancels_sent: set[str] = field(default_factory=set)
    cancels: list[tuple[str, str]] = field(default_factory=list)  # session, run
    refused_edits: set[str] = field(default_factory=set)  # sessions
    forks: dict[str, tuple[str, int]] = field(default_factory=dict)  # the source, and its least seq
    firings: list[Json] = field(default_factory=list)
    front_turns: list[FrontTurn] = field(default_factory=list)
    surprises: list[str] = field(default_factory=list)


class _Missing(Exception):
    """The session is gone. The checker knows whether a failover may have lost it."""


class Clients:
    def __init__(self, urls: Sequence[str], seed: int) -> None:
        self.told = Told()
        self._urls = urls
        self._seed = seed
        self._random = Random(seed)
        self._stop_talking, self._stop_approving = threading.Event(), threading.Event()
        self._patience = PATIENCE
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {PASSWORD}"},
            timeout=3,
            trust_env=False,
            verify=False,
        )

    @contextmanager
    def at_work(self, lost_ends: Callable[[], dict[str, set[str]]] = dict) -> Iterator[None]:
        """On leaving, each client finishes the turn that it has begun, and then the runs whose end
        a failover lost. `lost_ends` gives those runs by session."""
        with self._http, ThreadPoolExecutor(2 * TALKERS + FRONT_TALKERS + 2) as self._pool:
            approver = self._pool.submit(self._noting, self._approve)
            others = [self._pool.submit(self._noting, self._talk, n) for n in range(TALKERS)]
            others.append(self._pool.submit(self._noting, self._ring_bell))
            for number in range(FRONT_TALKERS):
                others.append(self._pool.submit(self._noting, self._talk_to_fronts, number))
            try:
                yield
            except BaseException:
                self._patience = 0  # the nodes may be gone
                raise
            finally:
                self._stop_talking.set()
                for each in others:
                    each.result()
                for session, runs in lost_ends().items():
                    if session in self.told.frames:
                        self._noting(self._return_to, session, runs)
                self._stop_approving.set()
                approver.result()

    def _noting(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self.told.surprises.append(f"a client gave up: {error!r}")

    def _call(self, method: str, path: str, body: Json | None = None, *also: int) -> Json:
        """Goes from node to node until one gives an answer that is final."""
        began = time.monotonic()
        while time.monotonic() < began + self._patience:
            with suppress(httpx.TransportError):
                url = self._random.choice(self._urls) + "/v1" + path
                response = self._http.request(method, url, json=body)
                if response.is_success or response.status_code in also:
                    return {"code": response.status_code, **response.json()}
                if response.status_code == 404 and path.startswith("/sessions/"):
                    raise _Missing
                if response.status_code not in (429, 503):
                    raise RuntimeError(f"{method} {path}: {response.status_code} {response.text}")
            time.sleep(0.05)
        raise TimeoutError(f"{method} {path}")

    def _talk(self, number: int) -> None:
        random = Random(f"{self._seed} {number}")
        while not self._stop_talking.is_set():
            session = str(uuid.uuid4())
            fields = {"user": f"u{random.random()}", "agent": AGENTS[number % len(AGENTS)]}
            self._call("POST", "/sessions", {"sessionId": session, **fields})
            self.told.sessions.append(session)
            frames = self.told.frames[session] = []
            over, cancels = threading.Event(), random.random() < 0.4
            follower = self._pool.submit(self._noting, self._follow, session, frames, over)
            try:
                for _ in range(TURNS_IN_A_SESSION):
                    if not self._stop_talking.is_set():
                        self._turn(session, random, cancels and random.random() < 0.4)
            except _Missing:
                self.told.missing.add(session)
            finally:
                over.set()
                follower.result()

    def _talk_to_fronts(self, number: int) -> None:
        def is_late(began: float) -> bool:
            return time.monotonic() > began + self._patience

        random = Random(f"{self._seed} front {number}")
        while not self._stop_talking.wait(0.3):
            self.told.front_turns.append(take_turn(self._http, self._urls, random, is_late))

    def _turn(self, session: str, random: Random, stops: bool) -> None:
        manner = random.choice(STOPPING_MANNERS if stops else MANNERS)
        if stops:
            self.told.cancels_sent.add(session)
        name, first = self._say(session, random, wait=manner == "wait")
        receipts = [first]
        if manner != "wait":
            time.sleep(random.uniform(0, 0.3))
        if manner in ("queue", "guide", "interrupt"):
            receipts.append(self._say(session, random, delivery=manner)[1])
        elif manner == "edit":
            receipts.append(self._say(session, random, f"not-{name} ", replaceSeq=first["seq"])[1])
        elif manner == "fork":
            fork = str(uuid.uuid4())
            self._call("POST", f"/sessions/{session}/fork", {"sessionId": fork})
            self.told.sessions.append(fork)
            self.told.forks[fork] = session, first["seq"]
        elif manner == "cancel":
            receipt = self._call("POST", f"/sessions/{session}/cancel")
            if receipt["status"] in ("cancelling", "cancelled"):
                self.told.cancels.append((session, first["runId"]))
        self._await_ends(session, {each["runId"] for each in receipts if "runId" in each})

    def _await_ends(self, session: str, runs: set[str]) -> None:
        began, frames = time.monotonic(), self.told.frames[session]
        looked, awaited, fetched = began, runs, set[str]()
        while awaited - {data["runId"] for _, kind, data in frames if kind == "run.finished"}:
            if time.monotonic() > began + self._patience:
                raise TimeoutError(f"the stream of session {session} never ended the runs {runs}")
            if time.monotonic() > looked + 1:
                looked, awaited = time.monotonic(), awaited & self._yet_to_end(session, len(frames))
                fetched.clear()  # a failover may have lost a result
            for id, name in _open_fetches(frames).items():
                if id not in fetched:
                    self._send_result(session, id, name)
                    fetched.add(id)
            time.sleep(0.03)

    def _return_to(self, session: str, runs: set[str]) -> None:
        """A run whose end was lost goes on, and may call the tool of a client that has left."""
        began = time.monotonic()
        with suppress(_Missing):
            while unfinished := self._unfinished(session, runs):
                if time.monotonic() > began + self._patience:
                    raise TimeoutError(f"session {session} never ended the runs {runs} again")
                for id, name in _open_fetches(unfinished).items():
                    self._send_result(session, id, name)
                    self.told.returned_to.add(session)
                time.sleep(0.03)

    def _unfinished(self, session: str, runs: set[str]) -> list[tuple[int, str, Json]]:
        """The events of those runs that have not ended."""
        events = self._events(session)
        runs = runs - {each["runId"] for each in events if each["kind"] == "run.finished"}
        return [(it["seq"], it["kind"], it["payload"]) for it in events if it["runId"] in runs]

    def _send_result(self, session: str, call: str, name: str) -> None:
        body = {"toolCallId": call, "content": f"fetched {name}"}
        self._call("POST", f"/sessions/{session}/tool-results", body, 404, 409)

    def _events(self, session: str) -> list[Json]:
        return list(self._call("GET", f"/sessions/{session}/events?limit=1000")["events"])

    def _yet_to_end(self, session: str, streamed: int) -> set[str]:
        """The runs whose end a stream can still deliver. A failover may have lost others."""
        events = self._events(session)
        ended = {each["runId"] for each in events[:streamed] if each["kind"] == "run.finished"}
        return {each["runId"] for each in events} - ended

    def _say(
        self, session: str, random: Random, prefix: str = "", **options: object
    ) -> tuple[str, Json]:
        """The input's name and its receipt. An edit is refused if a failover lost its input."""
        name = uuid.uuid4().hex
        text = f"{prefix}{random.choice(VERBS)} {name}"
        body = {"text": text, "requestId": name, "tools": [FETCH], **options}
        receipt = self._call("POST", f"/sessions/{session}/input", body, *([400] if prefix else []))
        if receipt["code"] == 400:
            self.told.refused_edits.add(session)
        else:
            self.told.inputs.append((session, text, receipt))
        return name, receipt

    def _follow(
        self, session: str, frames: list[tuple[int, str, Json]], over: threading.Event
    ) -> None:
        """Nothing is dropped as a repeat here: that is the daemon's promise."""
        while not over.wait(0.02):
            url = (
                f"{self._random.choice(self._urls)}/v1/sessions/{session}/events/stream?partials=1"
            )
            connected_at = self.told.connected_at.setdefault(session, set())
            connected_at.add(len(frames))
            resume = {"Last-Event-ID": str(frames[-1][0])} if frames else {}
            with (
                suppress(httpx.TransportError),
                self._http.stream("GET", url, headers=resume) as response,
            ):
                if response.status_code == 404:
                    self.told.missing.add(session)
                elif response.status_code not in (200, 429, 503):
                    raise RuntimeError(f"a stream got {response.status_code}")
                for frame in Frames(response) if response.is_success else ():
                    if frame["kind"] == "rewind":
                        del frames[frame["seq"] :]
                        connected_at -= {seq for seq in connected_at if seq > frame["seq"]}
                        self.told.rewinds += 1
                    elif frame["seq"] is not None:
                        frames.append((frame["seq"], frame["kind"], frame["payload"]))
                    if over.is_set():
                        return

    def _approve(self) -> None:
        while not self._stop_approving.wait(0.2):
            for each in self._call("GET", "/decisions?status=open")["decisions"]:
                session, id = each["sessionId"], each["decisionId"]
                option = "deny" if id[0] in "012" else "approve"
                path = f"/sessions/{session}/decisions/{id}"
                code = self._call("POST", path, {"optionId": option}, 404, 409)["code"]
                if code == 404:
                    self.told.missing_decisions.add(id)
                elif code != 409:
                    self.told.answers.append((session, id, option))

    def _ring_bell(self) -> None:
        while not self._stop_talking.wait(1):
            fired = self._call("POST", "/triggers/bell/fire", {"idempotencyKey": uuid.uuid4().hex})
            self.told.firings.append(fired["result"])


def _open_fetches(frames: list[tuple[int, str, Json]]) -> dict[str, str]:
    """The name in each call of the clients' tool that has no result yet, by the call's id."""
    calls = {}
    for _, kind, data in frames.copy():
        if kind == "assistant.message":
            fetches = (block for block in data["content"] if block.get("name") == "fetch")
            calls |= {block["id"]: block["arguments"]["name"] for block in fetches}
        elif kind == "tool.result":
            calls.pop(data["toolCallId"], None)
    return calls
