"""A reply in the making: bounded, and fit to be stored whatever the model sent."""

import codecs
import json
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from msgspec import Meta

from keeld.agent.providers.call import Completion, ProviderError
from keeld.events import Block, Partial, PartialType, ToolCall, Usage

MAX_REPLY_CHARS = 4_000_000
BLOCK_CHARS = 400  # what a block costs by itself, so that empty ones are bounded too
_MAX_DEPTH = 64

TokenCount = Annotated[int, Meta(ge=0, lt=2**31)] | None

_Utf16Decoder = codecs.getincrementaldecoder("utf-16-le")


def mend(text: str) -> str:
    """Replace lone surrogates, which JSON can express and UTF-8 cannot."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def storable(value: Any, depth: int = 0) -> Any:
    """Parsed JSON with its strings mended. Raises ValueError if the log could not hold it."""
    if depth > _MAX_DEPTH or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError("JSON that is nested too deeply, or a number that is not finite")
    if isinstance(value, dict):
        return {mend(key): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    return mend(value) if isinstance(value, str) else value


class Draft(ABC):
    """Each dialect says what its frames mean."""

    def __init__(self, emit: Callable[[Partial], None]) -> None:
        self.emit = emit
        self.size = 0  # grows exactly when the model makes progress
        self.stop_reason: str | None = None
        self.usage = Usage(0, 0)

    @abstractmethod
    def feed(self, frame: Any) -> None:
        """Take one parsed frame. Raises ValueError if it makes no sense."""

    @abstractmethod
    def blocks(self) -> Iterable[Block | None]: ...

    def grow(self, chars: int) -> None:
        self.size += chars
        if self.size > MAX_REPLY_CHARS:
            raise ProviderError(
                f"the reply is longer than {MAX_REPLY_CHARS} characters; set max_output_tokens",
                transient=False,
            )

    def completion(self) -> Completion:
        if self.stop_reason is None:
            raise ProviderError("the stream ended before the reply did", transient=True)
        content = tuple(block for block in self.blocks() if block)
        reason = self.stop_reason
        if reason == "stop" and any(isinstance(block, ToolCall) for block in content):
            reason = "toolUse"  # told from the content, since servers often get this wrong
        return Completion(content, reason, self.usage)


class Pieces:
    """A string that arrives in pieces, which may split a surrogate pair."""

    def __init__(self, draft: Draft, shown_as: PartialType | None = None) -> None:
        self._draft = draft
        self._shown_as = shown_as
        self._decoder = _Utf16Decoder("replace")
        self._pieces: list[str] = []

    def add(self, piece: str | None) -> None:
        if piece:
            self._draft.grow(len(piece))
            self._keep(self._decoder.decode(piece.encode("utf-16-le", "surrogatepass")))

    def so_far(self) -> str:
        return "".join(self._pieces)

    def finish(self) -> str:
        self._keep(self._decoder.decode(b"", final=True))
        return self.so_far()

    def _keep(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            if self._shown_as:
                self._draft.emit(Partial(self._shown_as, text))


class CallDraft:
    def __init__(self, draft: Draft, issued_id: str, name: str) -> None:
        draft.grow(BLOCK_CHARS + len(issued_id) + len(name))
        self._draft = draft
        self.issued_id = issued_id
        self.name = name
        self.arguments = Pieces(draft)
        self.extra: dict[str, Any] = {}

    def has_whole_arguments(self) -> bool:
        return _parse_object(self.arguments.so_far()) is not None

    def finish(self) -> ToolCall | None:
        written = self.arguments.finish()
        if not written and self._draft.stop_reason == "length":
            return None  # cut off before its arguments, which is not the same as having none
        arguments = _parse_object(written if written.strip() else "{}")
        kept = {"id": self.issued_id, "extra": self.extra}
        return ToolCall(
            # Servers omit ids, repeat them, and use forms that other providers refuse.
            id=f"call_{secrets.token_hex(12)}",
            name=mend(self.name),
            arguments=arguments or {},
            malformed=written if arguments is None else None,
            provider_data=storable({key: value for key, value in kept.items() if value}) or None,
        )


def _parse_object(text: str) -> dict[str, Any] | None:
    try:
        value = storable(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
