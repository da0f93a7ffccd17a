"""Large files, ten at a time."""

import hashlib
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.benchmarks.harness import Bench, Figure, benchmark, resident_mib
from tests.support.node import Node, ok

FILES = 10
MIB_EACH = 64


def peak_mib(node: Node) -> float:
    """The kernel's high-water mark, which misses no spike."""
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


@benchmark
def files(bench: Bench) -> Iterator[Figure]:
    """Memory and speed for ten concurrent 64 MiB uploads, and then downloads."""
    node = bench.node().start()
    session, before = node.session(), resident_mib(node)
    reads: list[float] = []

    def upload(_: int) -> Any:
        block = os.urandom(2**20)
        return ok(node.post("/v1/files", content=(block for _ in range(MIB_EACH))), 201)

    def download(file: Any) -> None:
        digest = hashlib.sha256()
        with node.http.stream("GET", file["url"]) as response:
            for piece in response.iter_raw():
                digest.update(piece)
        assert (digest.hexdigest(), file["size"]) == (file["sha256"], MIB_EACH * 2**20)

    def together(transfer: Callable[[Any], Any], items: Any) -> tuple[list[Any], str]:
        began = time.perf_counter()
        with ThreadPoolExecutor(FILES) as pool:
            futures = [pool.submit(transfer, item) for item in items]
            while not all(future.done() for future in futures):
                asked = time.perf_counter()
                ok(node.get(f"/v1/sessions/{session}"))
                reads.append(1000 * (time.perf_counter() - asked))
                time.sleep(0.05)
        rate = FILES * MIB_EACH / (time.perf_counter() - began)
        return [future.result() for future in futures], f"{rate:.0f} MiB/s"

    stored, up = together(upload, range(FILES))
    _, down = together(download, stored)
    added = peak_mib(node) - before
    measure = f"Peak memory added by {FILES} transfers of {MIB_EACH} MiB"
    yield Figure(measure, f"{added:.1f} MiB", "100 MiB", added < 100)
    yield Figure("Uploads, together", up)
    yield Figure("Downloads, together", down)
    result = f"{statistics.median(reads):.0f} ms, and {max(reads):.0f} ms at worst"
    yield Figure("Median read of a session beside them", result)
