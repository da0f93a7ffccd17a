"""The plugins that a node has loaded."""

from keeld.events import Record


class HookCounters(Record, frozen=True):
    subscriptions: int
    emitted: int
    delivered: int
    dropped: int
    failed: int
    queued: int
    capacity: int


class PluginView(Record, frozen=True):
    id: str
    version: str
    state: str
    provides: list[str]
    tools: list[str]
    hooks: list[str]
    triggers: list[str]


class PluginList(Record, frozen=True):
    generation: int
    hooks: HookCounters
    plugins: list[PluginView]
