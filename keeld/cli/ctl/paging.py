"""Lists that come a page at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import click

from keeld.cli.ctl.connection import F
from keeld.cli.layout import table

LARGEST = 200


class Page(Protocol):
    @property
    def has_more(self) -> bool: ...
    @property
    def next_cursor(self) -> str: ...


P = TypeVar("P", bound=Page)


def pages(fetch: Callable[..., P], *arguments: object, **filters: object) -> Iterator[P]:
    yield (page := fetch(*arguments, **filters, limit=LARGEST))
    while page.has_more:
        yield (page := fetch(*arguments, **filters, limit=LARGEST, after=page.next_cursor))


def page_options(act: F) -> F:
    limit = click.option("--limit", type=click.IntRange(1, LARGEST), default=50, show_default=True)
    after = click.option("--after", default="", metavar="CURSOR", help="Go on from here.")
    return limit(after(act))


def page_lines(page: Page, titles: str, rows: Iterable[Iterable[object]]) -> Iterator[str]:
    yield from table([titles.split(), *rows])
    if page.has_more:
        yield f"There are more: add --after={page.next_cursor}"
