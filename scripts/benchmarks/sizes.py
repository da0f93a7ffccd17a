"""Whether a request costs more because of how much is stored."""

import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from scripts.benchmarks.harness import Bench, Figure, benchmark, resident_mib
from tests.support.node import PASSWORD, TENANT, Node, ok
from tests.support.postgres import sql
from tests.support.waits import insert_decisions

STREAMS = 200


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _unread_streams(bench: Bench, node: Node, inputs: int, length: int) -> Figure:
    session = node.session()
    for _ in range(inputs):
        node.ask(session, "x" * length)
    request = f"GET /v1/sessions/{session}/events/stream HTTP/1.1\r\nHost: keeld\r\n"
    request += f"Authorization: Bearer {PASSWORD}\r\n\r\n"

    def open_streams() -> float:
        for _ in range(STREAMS):
            stream = bench.cleanup.enter_context(socket.socket())
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stream.connect(("127.0.0.1", node.port))
            stream.sendall(request.encode())
        time.sleep(12)
        return resident_mib(node)

    first = open_streams()  # these also fill the node's caches and the allocator's free lists
    each = 1024 * (open_streams() - first) / STREAMS
    measure = f"An unread stream of a log with events of {length:,} bytes"
    return Figure(measure, f"{each:.0f} KiB", "256 KiB", each <= 256)


@benchmark
def unread_streams(bench: Bench) -> Iterator[Figure]:
    """The memory of streams whose clients never read, on logs of 6 MB."""
    for name, inputs, length in (("a", 3, 1_000_000), ("b", 300, 10_000)):
        node = bench.node(name).start()
        yield _unread_streams(bench, node, inputs, length)
        node.kill()


@benchmark
def usage(bench: Bench) -> Iterator[Figure]:
    """A page of usage, with ten thousand model calls stored and with a million."""
    node, stored, times = bench.node().start(), 0, []
    for calls in (10_000, 1_000_000):
        sql(
            bench.database,
            f"""INSERT INTO keeld.usage
            SELECT '{TENANT}', md5((n / 10)::text)::uuid, now() - n * interval '1 s',
                   3, 1, 0, 0, 0, 'p', 'm'
            FROM generate_series({stored}, {calls - 1}) n;
            ANALYZE keeld.usage""",
        )
        stored = calls
        read = partial(node.get, f"/v1/tenants/{TENANT}/usage")
        assert ok(read())["totals"]["outputTokens"] == calls
        times.append(median(_seconds(read) for _ in range(30)))
    ratio = times[1] / times[0]
    yield Figure("A page of usage at 100 times the calls", f"{ratio:.1f}x", "2x", ratio <= 2)


def _cancel_seconds(bench: Bench, node: Node, decisions: int) -> tuple[float, list[float]]:
    """The time of a cancel that closes so many decisions, and of other turns meanwhile."""
    crowded, other = node.session(), node.session()
    insert_decisions(bench.database, crowded, decisions)
    beside = []
    with ThreadPoolExecutor() as pool:
        cancel = pool.submit(_seconds, lambda: ok(node.post(f"/v1/sessions/{crowded}/cancel")))
        while not cancel.done():
            beside.append(_seconds(partial(node.ask, other, "hello")))
    assert sql(bench.database, "SELECT DISTINCT status FROM keeld.decisions") == [["cancelled"]]
    return cancel.result(), beside


@benchmark
def large_cancel(bench: Bench) -> Iterator[Figure]:
    """A cancel that closes 20,000 decisions, and other sessions' turns meanwhile."""
    node = bench.node().start()
    turn = partial(node.ask, node.session(), "hello")
    alone = median(_seconds(turn) for _ in range(100))
    small, _ = _cancel_seconds(bench, node, 2_000)
    large, beside = _cancel_seconds(bench, node, 20_000)
    growth, slowdown, share = large / small, median(beside) / alone, max(beside) / large
    result = f"{growth:.1f}x, at {large:.1f} s"
    yield Figure("A cancel of 20,000 decisions, beside one of 2,000", result, "15x", growth <= 15)
    yield Figure("The median turn meanwhile", f"{slowdown:.1f}x", "10x", slowdown <= 10)
    result = f"{share:.0%} of the cancel's time"
    yield Figure("The slowest turn meanwhile", result, "under 10%", share < 0.1)
