"""The order in which pending runs get free slots."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from uuid import UUID

from cachetools import LRUCache

from keeld.store.leases import Candidate


class Fairness:
    """First the tenant with the fewest runs in flight; of equals, the one served longest ago."""

    def __init__(self) -> None:
        self._served = LRUCache[UUID, int](10_000)
        self._clock = count(1)

    def note_served(self, tenant: UUID) -> None:
        self._served[tenant] = next(self._clock)

    def order(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """`candidates` has each tenant's runs oldest first, and so has the result."""
        ahead = Counter[UUID]()

        def rank(candidate: Candidate) -> tuple[int, int, float]:
            tenant = candidate.session.tenant
            ahead[tenant] += 1
            load = candidate.tenant_running + ahead[tenant]
            return load, self._served.get(tenant, 0), -candidate.waited

        return sorted(candidates, key=rank)
