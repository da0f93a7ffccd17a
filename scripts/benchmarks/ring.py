"""The director ring, on its default settings."""

import socket
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from scripts.benchmarks.harness import Bench, Figure, benchmark, resident_mib
from tests.support.mock_model import Gate, MockModel, Say
from tests.support.node import eventually, ok
from tests.support.ring import TOKEN, in_ring, start_ring, wait_formed

PINS = 200_000


@benchmark
def takeover(bench: Bench) -> Iterator[Figure]:
    """From kill -9 of a run's owner to the next call of the model."""
    model = bench.cleanup.enter_context(MockModel())
    nodes = start_ring(bench.node, "abc", providers={"mock": model.provider()})
    seconds = []
    for _ in range(5):
        time.sleep(3)  # a node that has only just connected declares nobody dead
        model.script(Say("held back", gate=(gate := Gate())))
        nodes[0].say(session := nodes[0].session(), "hello")
        gate.reached.wait(30)
        [owner] = [node for node in nodes if node.name == nodes[0].run(session)["node"]]
        killed = time.monotonic()
        owner.kill()
        eventually(lambda: model.requests[-1].at > killed)  # noqa: B023
        seconds.append(model.requests[-1].at - killed)
        owner.start()
        wait_formed(nodes)
    result = f"median {statistics.median(seconds):.2f} s, worst of 5 {max(seconds):.2f} s"
    yield Figure("Model called again after `kill -9`", result, "2 s", max(seconds) <= 2)


@benchmark
def propagation(bench: Bench) -> Iterator[Figure]:
    """From a backend change to its frame on the event feed of each of five nodes."""
    nodes = start_ring(bench.node, "abcde")
    headers, delays = {"Authorization": f"Bearer {TOKEN}"}, []

    def heard(lines: Iterator[str]) -> float:
        next(line for line in lines if line.startswith("data:"))
        return time.monotonic()

    with ExitStack() as stack, ThreadPoolExecutor(len(nodes)) as pool:
        feeds = [
            stack.enter_context(
                node.http.stream("GET", f"{node.director_url}/api/director/events", headers=headers)
            ).iter_lines()
            for node in nodes
        ]
        for number in range(1, 51):
            arrivals = pool.map(heard, feeds)
            began = time.monotonic()
            backend = {"ip": f"192.0.2.{number}", "port": 993}
            ok(nodes[number % 5].director("POST", "/backends", json=backend))
            delays.append(1000 * (max(arrivals) - began))
    result = f"median {statistics.median(delays):.0f} ms, worst of 50 {max(delays):.0f} ms"
    yield Figure("A backend change reaches 5 nodes", result, "100 ms", max(delays) <= 100)


@benchmark
def pins(bench: Bench) -> Iterator[Figure]:
    """The memory for 200,000 pins, and their transfer to a node that joins."""
    first, joiner = in_ring(bench.node, "ab")
    empty = resident_mib(first.start())
    request = "GET /api/director/map?user=u{}&pin=1 HTTP/1.1\r\nHost: x\r\n"
    request += f"Authorization: Bearer {TOKEN}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", first.config["director"]["api"]["port"])) as sock:
        made = 0
        while missing := PINS - first.metrics()["director"]["pins"]:  # a few hashes collide
            batch = range(made, made := made + min(missing, 500))
            sock.sendall("".join(map(request.format, batch)).encode())
            answers = b""
            while answers.count(b"}") < len(batch):
                answers += sock.recv(1 << 16)

    joiner.start()
    began = time.monotonic()
    eventually(lambda: joiner.metrics()["director"]["pins"] == PINS, timeout=120)
    seconds = time.monotonic() - began
    grown = max(resident_mib(node) for node in (first, joiner)) - empty
    yield Figure(f"Memory for {PINS:,} pins", f"{grown:.0f} MiB", "64 MiB", grown <= 64)
    missed = sum(node.metrics()["director"]["missed_heartbeats"] for node in (first, joiner))
    result = f"{seconds:.1f} s, {missed} heartbeats missed"
    yield Figure("A joining node receives them", result, "none missed", missed == 0)
