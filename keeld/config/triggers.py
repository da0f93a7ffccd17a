"""The keys of `triggers`."""

from keeld.config.values import Section


class Trigger(Section, frozen=True):
    prompt: str
