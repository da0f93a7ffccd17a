"""A plugin whose tools leave a trace, and ways to steer a run that uses them."""

from tests.support.node import eventually, ok, payloads
from tests.support.plugins import install

SOURCE = '''
import os
from pathlib import Path

import trio

from keeld.plugin import Context, Plugin

plugin = Plugin(version="1")
FOLDER = Path(os.environ["ACTING_FOLDER"])


async def _trace(name: str, context: Context, hold: bool) -> str:
    with (FOLDER / "trace").open("a") as file:
        print(name, context.idempotency_key, file=file)
    while hold and not (FOLDER / f"free-{name}").exists():
        await trio.sleep(0.02)
    return f"did {name}"


@plugin.tool
async def act(name: str, context: Context, hold: bool = False) -> str:
    """Has a side effect."""
    return await _trace(name, context, hold)


@plugin.tool(approval=True)
async def risk(name: str, context: Context) -> str:
    """Has a side effect, and needs an approval."""
    return await _trace(name, context, False)


@plugin.tool(replay_safe=True)
async def look(name: str, context: Context, hold: bool = False) -> str:
    """May be repeated."""
    return await _trace(name, context, hold)


@plugin.tool(timeout=0.1)
async def hang() -> str:
    """Never ends."""
    await trio.sleep_forever()


@plugin.tool(replay_safe=True)
async def emit(what: str = "odd") -> str:
    """Returns something awkward."""
    return "word " * 100_000 if what == "much" else "a\\0b\\ud800c"
'''


class Acting:
    """`make_node(**acting.config)` gives the default agent these tools and the built-in ones."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "trace").touch()
        self.env = install(folder, "acting", SOURCE) | {"ACTING_FOLDER": str(folder)}
        self.config = {
            "env": self.env,
            "plugins": {"acting": {}},
            "agents": {"default": {"tools": ["*"]}},
        }

    def keys(self, name):
        """The idempotency key of each time that a call of that name ran."""
        lines = (self.folder / "trace").read_text().splitlines()
        return [key for each, key in map(str.split, lines) if each == name]

    def free(self, name):
        (self.folder / f"free-{name}").touch()


def results(events):
    return [each["content"][0]["text"] for each in payloads(events, "tool.result")]


def open_decisions(node, session):
    return ok(node.get(f"/v1/sessions/{session}/decisions?status=open"))["decisions"]


def answer(node, decision, **body):
    path = f"/v1/sessions/{decision['sessionId']}/decisions/{decision['decisionId']}"
    return node.post(path, json=body or {"optionId": "approve"})


def children(node, session):
    return ok(node.get("/v1/subagents", params={"parentSessionId": session}))["subagents"]


def parked(node, session):
    return eventually(lambda: node.run(session)["status"] == "waiting")
