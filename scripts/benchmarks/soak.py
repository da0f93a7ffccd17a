"""Whether anything leaks under the load of `scripts/chaos`, with no faults."""

import time
from collections.abc import Iterator
from statistics import median

import psutil

from scripts.benchmarks.harness import Bench, Figure, benchmark, resident_mib
from scripts.faults.clients import Clients
from scripts.faults.world import World
from tests.support.node import Node, ok

MINUTES = 15
# From the middle third to the last. Descriptors and tasks come and go with the load.
GROWTH = {"MiB": 1.01, "Descriptors": 1.05, "Tasks": 1.05}


def _sample(node: Node) -> tuple[float, int, int]:
    descriptors = psutil.Process(node.process.pid).num_fds()
    return resident_mib(node), descriptors, ok(node.get("/v1/health"))["tasks"]


@benchmark
def soak(bench: Bench) -> Iterator[Figure]:
    """15 minutes of tools, approvals, sub-agents, cancels, triggers and streams on three nodes."""
    # The transcript cache is meant to grow to its bound, so it gets one that it reaches early.
    with World.start(bench.folder, forks=False, runs={"cache_mb": 2, "lease_ms": 10_000}) as world:
        clients, samples = Clients([node.url for node in world.nodes], seed=1), []
        with clients.at_work():
            for _ in range(MINUTES * 60):
                time.sleep(1)
                samples.append([sum(each) for each in zip(*map(_sample, world.nodes), strict=True)])
        assert not clients.told.surprises, clients.told.surprises
    yield Figure(f"Inputs in {MINUTES} minutes of mixed load", f"{len(clients.told.inputs):,}")
    third = len(samples) // 3
    for name, series in zip(GROWTH, zip(*samples, strict=True), strict=True):
        levels = [median(series[n * third : (n + 1) * third]) for n in range(3)]
        result = ", ".join(f"{level:.0f}" for level in levels)
        met = levels[2] <= GROWTH[name] * levels[1]
        yield Figure(f"{name} of the three nodes, in each third", result, "levels off", met)
