"""Other people's text, made safe for a terminal."""

import click

_CONTROLS: dict[int, str | None] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): None,
}


def inert(text: str) -> str:
    """Swap control characters for their pictures, such as ␛, so that none can act."""
    return text.translate(_CONTROLS)


class Failure(click.ClickException):
    """Ends a command with one message and exit code 1."""

    def __init__(self, message: str) -> None:
        super().__init__(inert(message))
