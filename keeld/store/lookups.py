"""Finds rows by their keys, many to a statement, so that a crowd costs one round trip."""

from keeld.store.batcher import Batcher
from keeld.store.pool import Pool, Row
from keeld.store.statements import SQL

_Wanted = tuple[str, tuple[object, ...]]


class Lookups:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.batcher = Batcher(self._find, items=500, size=1)

    async def row(self, query: str, *key: object) -> Row | None:
        """`query` takes an array for each part of the key, and numbers its rows in `n`."""
        return await self.batcher.submit((query, key))

    async def _find(self, wanted: list[_Wanted]) -> list[Row | None]:
        found: dict[_Wanted, Row] = {}
        for query in {query for query, _ in wanted}:
            keys = list({key for each, key in wanted if each == query})
            for row in await self._pool.fetch(SQL[query], *zip(*keys, strict=True)):
                found[query, keys[row["n"] - 1]] = row
        return [found.get(each) for each in wanted]
