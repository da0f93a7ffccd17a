"""The triggers of the generation in force: the operator's, and those of its plugins."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from uuid import UUID, uuid5

import msgspec

from keeld.config.live import Generation, Live
from keeld.config.schema import Config
from keeld.config.triggers import Trigger
from keeld.config.values import Mistake
from keeld.errors import NotFound
from keeld.harness.triggers.schedule import Schedule, schedule_of
from keeld.store.tenants import DEFAULT_TENANT

log = logging.getLogger(__name__)

Contributed = Callable[[Config], Mapping[str, Mapping[str, object]]]


@dataclass(frozen=True)
class Entry:
    id: str
    uid: UUID
    tenant: UUID
    settings: Trigger
    schedule: Schedule | None


class Roster:
    def __init__(self, live: Live, contributed: Contributed) -> None:
        self._live = live
        self._contributed = contributed
        self._generation: Generation | None = None
        self._entries: dict[str, Entry] = {}

    def entries(self) -> Mapping[str, Entry]:
        if (generation := self._live.generation) is not self._generation:
            triggers = self._of_plugins(generation.config) | generation.config.triggers
            self._entries = {id: _entry(id, triggers[id]) for id in sorted(triggers)}
            self._generation = generation
        return self._entries

    def find(self, tenant: UUID, id: str) -> Entry:
        entry = self.entries().get(id)
        if entry is None or entry.tenant != tenant:
            raise NotFound("no such trigger; GET /v1/triggers lists them")
        return entry

    def _of_plugins(self, config: Config) -> dict[str, Trigger]:
        triggers = {}
        for id, keys in self._contributed(config).items():
            try:
                triggers[id] = msgspec.convert(keys, Trigger)
            except (Mistake, msgspec.ValidationError) as error:
                log.error("leaving out a plugin's trigger", extra={"id": id, "error": str(error)})
        return triggers


def _entry(id: str, settings: Trigger) -> Entry:
    tenant = settings.tenant or DEFAULT_TENANT
    return Entry(id, uuid5(tenant, f"trigger {id}"), tenant, settings, schedule_of(settings))
