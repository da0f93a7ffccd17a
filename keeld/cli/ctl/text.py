"""Other people's text, made safe for a terminal."""

import json
import unicodedata

_CONTROLS: dict[int, str | None] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): None,
}
_LAYOUT = {
    ord("\n"): "\N{SYMBOL FOR LINE FEED}",
    # Separators, and the embeddings, overrides and isolates that reorder the rest of a line.
    **dict.fromkeys([*range(0x2028, 0x202F), *range(0x2066, 0x206A)], "\N{REPLACEMENT CHARACTER}"),
}
_BLANKS = "\u115f\u1160\u2800\u3164\uffa0"  # they count as printable, and leave no mark


def inert(text: str) -> str:
    """Swap control characters for their pictures, such as ␛, so that none can act."""
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    """For a row of a listing, where a line break could pass for another row."""
    return inert(text).translate(_LAYOUT)


def short(text: str, width: int = 100) -> str:
    """The beginning of it, on one line."""
    text = " ".join(text.split())
    return one_line(text if len(text) <= width else text[: width - 1] + "…")


def exact(value: object, indent: int | None = None) -> str:
    """JSON that hides nothing: what is invisible, or may change the order, is an escape."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    escapes = {ord(char): json.dumps(char)[1:-1] for char in set(text) if _may_deceive(char)}
    return text.translate(escapes)


def _may_deceive(char: str) -> bool:
    return char != "\n" and (
        not char.isprintable()
        or char in _BLANKS
        or unicodedata.category(char) in ("Mn", "Me")
        or unicodedata.bidirectional(char) in ("R", "AL", "AN")
    )
