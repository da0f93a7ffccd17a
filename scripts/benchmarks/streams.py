"""Many streams at once: idle ones, and ones that carry tokens."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from statistics import median, quantiles

import uvloop

from scripts.benchmarks.callers import KeeldCaller, connect, timed_turn
from scripts.benchmarks.harness import Bench, Figure, benchmark, cpu_seconds, resident_mib
from tests.support.mock_model import Frames, MockModel, Say
from tests.support.mock_model.dialects import DIALECTS, Delta
from tests.support.mock_model.server import Request

STREAMS = 10_000
IDLE_SECONDS = 45  # three heartbeats on each
RUNS, TOKENS_A_SECOND, TOKENS = 100, 30, 600


@benchmark
def idle_streams(bench: Bench) -> Iterator[Figure]:
    """10,000 open streams, each on a session of its own."""
    node = bench.node().start()

    async def hold() -> tuple[float, float]:
        async with connect(node.url) as http:
            callers = [KeeldCaller(http) for _ in range(STREAMS)]
            batches = [callers[start : start + 50] for start in range(0, STREAMS, 50)]
            for batch in batches:
                await asyncio.gather(*(each.begin_session("?partials=1") for each in batch))
            before = cpu_seconds(node.process.pid)
            await asyncio.sleep(IDLE_SECONDS)
            cost = resident_mib(node), (cpu_seconds(node.process.pid) - before) / IDLE_SECONDS
            for batch in batches:
                await asyncio.gather(*(timed_turn(each, "still there?") for each in batch))
            return cost

    memory, share = uvloop.run(hold())
    yield Figure(f"Memory with {STREAMS:,} streams", f"{memory:.0f} MiB", "512 MiB", memory <= 512)
    yield Figure("CPU while they are idle", f"{share:.1%} of a core", "10%", share < 0.1)


def _tell_the_time(request: Request) -> Frames:
    """Each token is the moment at which the model sent it."""

    def frames() -> Iterator[dict[str, object]]:
        due = time.monotonic()
        for frame in DIALECTS["openai"].frames(Say("now " * TOKENS), request.body, (1, TOKENS)):
            if isinstance(frame, Delta):
                due += 1 / TOKENS_A_SECOND
                time.sleep(max(0, due - time.monotonic()))
                frame["choices"][0]["delta"]["content"] = f"{time.monotonic()} "
            yield frame

    return Frames(frames())


@benchmark
def token_delay(bench: Bench) -> Iterator[Figure]:
    """From the model to the client, with 100 runs of 30 tokens a second."""
    model = bench.cleanup.enter_context(MockModel())
    node = bench.node(providers={"mock": model.provider()}).start()
    node.ask(node.session(), "load the SDK")
    model.respond, delays = _tell_the_time, list[float]()

    async def listen(caller: KeeldCaller) -> None:
        await caller.begin_session("?partials=1")
        await asyncio.sleep(random.random())
        await caller.say("what time is it?")
        while b"event: run.finished" not in (frame := await caller.next_frame()):
            if b"assistant.delta" in frame:
                tokens = json.loads(frame.partition(b"data: ")[2])["delta"].split()
                delays.extend(1000 * (time.monotonic() - float(sent)) for sent in tokens)

    async def everyone() -> None:
        async with connect(node.url) as http:
            await asyncio.gather(*(listen(KeeldCaller(http)) for _ in range(RUNS)))

    uvloop.run(everyone())
    assert len(delays) >= RUNS * TOKENS
    worst = quantiles(delays, n=100)[-1]
    measure = f"Delay added to a token, with {RUNS} runs of {TOKENS_A_SECOND} a second"
    result = f"p99 {worst:.0f} ms, median {median(delays):.0f} ms"
    yield Figure(measure, result, "p99 100 ms", worst <= 100)
