"""Other people's text, made safe for a terminal, and how a command ends."""

from enum import IntEnum

import click

_CONTROLS: dict[int, str | None] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): None,
}


def inert(text: str) -> str:
    """Swap control characters for their pictures, such as ␛, so that none can act."""
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    """For a row of a listing, where a line break could pass for another row."""
    return inert(text).replace("\n", "\N{SYMBOL FOR LINE FEED}")


class Exit(IntEnum):
    OK = 0
    REJECTED = 1
    USAGE = 2
    NEEDS_RESTART = 3
    CONFLICT = 4
    DENIED = 5
    UNREACHABLE = 6
    TIMED_OUT = 7


class Failure(click.ClickException):
    """Ends a command with one message and an exit code."""

    def __init__(self, message: str, code: Exit = Exit.REJECTED) -> None:
        super().__init__(inert(message))
        self.exit_code = code  # type: ignore[misc]
