"""Loads the SQL under `sql/`: migrations, this release's functions, and named queries."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("sql")


def _read(folder: str) -> dict[str, str]:
    return {p.stem: p.read_text("utf-8") for p in sorted((_FOLDER / folder).glob("*.sql"))}


@dataclass(frozen=True)
class Migration:
    """`NNNN_name.sql`. With a line `-- compatible with: N`, releases at version N keep working."""

    version: int
    name: str
    compatible_with: int
    sql: str

    @classmethod
    def parse(cls, stem: str, sql: str) -> "Migration":
        number, _, name = stem.partition("_")
        declared = re.search(r"^-- compatible with: (\d+)$", sql, re.MULTILINE)
        return cls(int(number), name, int(declared[1] if declared else number), sql)


MIGRATIONS = [Migration.parse(stem, sql) for stem, sql in _read("migrations").items()]

_SOURCE = "\n".join(_read("code").values())
CODE_SCHEMA = "keeld_code_" + hashlib.sha256(_SOURCE.encode()).hexdigest()[:12]


def _qualify(sql: str) -> str:
    return re.sub(r"\bcode\.", f"{CODE_SCHEMA}.", sql)


CODE = f"CREATE SCHEMA {CODE_SCHEMA};\n{_qualify(_SOURCE)}"

SQL = {
    name: _qualify(text)
    for source in _read("queries").values()
    for name, _, text in (part.partition("\n") for part in source.split("-- name: ")[1:])
}


def filtered(name: str, arguments: list[object], filters: Mapping[str, object]) -> tuple[Any, ...]:
    """A query and its arguments, with `{filters}` made an equality for each column that has a
    value. Each combination is a statement of its own, and so gets the plan that suits it."""
    given = {column: value for column, value in filters.items() if value is not None}
    terms = [f" AND {column} = ${n}" for n, column in enumerate(given, len(arguments) + 1)]
    return SQL[name].format(filters="".join(terms)), *arguments, *given.values()
