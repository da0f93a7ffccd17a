"""The keys that say which tools there are, and the patterns that choose among them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from keeld.config.values import Section

Patterns = tuple[str, ...]


class AllExcept(Section, frozen=True):
    all_except: Patterns


Approval = Patterns | AllExcept


def matches(patterns: Iterable[str], name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def could_match(patterns: Iterable[str], prefix: str) -> bool:
    """Whether some name that starts with `prefix` might match."""
    starts = (re.split(r"[*?[]", pattern)[0] for pattern in patterns)
    return any(start.startswith(prefix) or prefix.startswith(start) for start in starts)


def demands_approval(rule: Approval, name: str) -> bool:
    return (
        not matches(rule.all_except, name) if isinstance(rule, AllExcept) else matches(rule, name)
    )
