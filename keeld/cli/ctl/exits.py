"""How a command ends."""

from enum import IntEnum

import click

from keeld.cli.ctl.text import inert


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
