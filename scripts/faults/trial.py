"""One run: load, faults, calm, and then the verdict."""

import subprocess
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from scripts.faults.checker import Evidence, check
from scripts.faults.clients import Clients, Told
from scripts.faults.faults import UNPRIVILEGED, inject, schedule
from scripts.faults.stored import lost_ends
from scripts.faults.world import World
from tests.support.control import RUNTIME
from tests.support.node import KEELD, eventually, ok
from tests.support.postgres import sql
from tests.support.ring import wait_formed

UNSETTLED = """
SELECT 'stuck run: ' || id || ' is ' || status FROM keeld.sessions
WHERE status IN ('pending', 'running', 'waiting')
UNION ALL SELECT 'stuck firing: ' || key FROM keeld.firings WHERE status = 'pending'
UNION ALL SELECT 'stuck sub-agent: ' || key FROM keeld.subagents WHERE status = 'running'
UNION ALL SELECT 'stuck decision: ' || id FROM keeld.decisions WHERE status = 'open'
UNION ALL SELECT 'stuck wait: ' || key FROM keeld.waits WHERE status = 'open'
"""


@dataclass
class Verdict:
    faults: Counter[str]
    evidence: Evidence
    problems: list[str]


def run(
    folder: Path,
    seed: int,
    count: int,
    fenced: bool = True,
    report: Callable[[int], None] = int,
    only: Collection[str] = UNPRIVILEGED,
) -> Verdict:
    with World.start(folder, hosts=2) as world:
        if not fenced:
            world.remove_fencing()
        clients = Clients([node.url for node in world.nodes], seed)
        with clients.at_work(lambda: lost_ends(world.promotions)):
            faults = inject(world, list(islice(schedule(seed, only), count)), report)
        problems = [*_settle(world), *_go_on(world, clients.told)]
        evidence = Evidence.gather(
            clients.told, world.database, world.effects.read_text(), world.promotions
        )
        problems += check(evidence)
        problems += [f"refused transcript: {each}" for each in world.model.take_rejections()]
        verify = [KEELD, "verify", "--config", world.nodes[0].file]
        if (verified := subprocess.run(verify, capture_output=True, text=True)).returncode:
            lines = (verified.stdout + verified.stderr).splitlines()
            problems += [f"keeld verify: {line}" for line in lines]
        return Verdict(faults, evidence, problems + world.shut_down())


def _settle(world: World) -> Iterator[str]:
    """With the faults over and the schedule off, all work must end and the ring must close."""
    for node in world.nodes:
        node.wait_ready().configure(triggers={"tick": {"enabled": False}})
        ok(world.controls[node.name].post(f"{RUNTIME}/reload", json={}), 202)
    with suppress(AssertionError):
        eventually(lambda: not sql(world.database, UNSETTLED))
    yield from (problem for [problem] in sql(world.database, UNSETTLED))
    try:
        wait_formed(world.nodes)
    except AssertionError:
        yield "the ring did not close again"


def _go_on(world: World, told: Told) -> Iterator[str]:
    """Every session takes another turn, and then reads the same from every node."""

    def try_out(number: int, session: str) -> str | None:
        node = world.nodes[number % 3]
        body = {"text": f"say goodbye-{session}", "requestId": "goodbye"}

        def take_turn() -> list[list[Any]] | None:
            """None after a 503, which a node answers if this process's proxies have stalled."""
            try:
                response = node.post(f"/v1/sessions/{session}/input", json=body)
                assert response.is_success, f"{response.status_code}: {response.text}"
                node.settled(session)
                return [each.events(session) for each in world.nodes]
            except AssertionError as error:
                if not str(error).startswith("503: "):
                    raise
                return None

        try:
            first, *others = eventually(take_turn)
        except AssertionError as error:
            return f"broken session: {session}: {error}"
        if first[-1]["payload"].get("status") != "done":
            return f"broken session: {session}"
        return None if others == [first, first] else f"nodes disagree: {session}"

    lost = {id for promotion in world.promotions for id in promotion.loss.sessions}
    sessions = [id for id in told.sessions if id not in lost]
    with ThreadPoolExecutor(12) as pool:
        yield from filter(None, pool.map(try_out, range(len(sessions)), sessions))
