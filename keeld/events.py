"""What a session's log holds. These shapes are both the stored format and the wire format.

A reader skips kinds and fields that it does not know, so nodes of two releases can share a log.
"""

from datetime import datetime
from typing import Any, ClassVar, Literal
from uuid import UUID

import msgspec
from msgspec import Raw, Struct


class Record(Struct, frozen=True, rename="camel"):
    """Named in camelCase on the wire."""


class Sparse(Record, frozen=True, omit_defaults=True):
    """A record whose optional fields are left out while they hold their default."""


class Text(Sparse, frozen=True, tag="text"):
    text: str


class Image(Sparse, frozen=True, tag="image"):
    mime: str
    data: bytes


class Thinking(Sparse, frozen=True, tag="thinking"):
    thinking: str
    # Whatever the provider sent in order to get it back: a signature, redacted data.
    provider_data: dict[str, Any] | None = None


class ToolCall(Sparse, frozen=True, tag="toolCall"):
    id: str
    name: str
    arguments: dict[str, Any]
    # What the model wrote, if that was no JSON object. Such a call never executes.
    malformed: str | None = None
    provider_data: dict[str, Any] | None = None


Block = Text | Thinking | ToolCall


class Selection(Sparse, frozen=True):
    model_id: str
    provider_id: str | None = None


class Sampling(Sparse, frozen=True):
    temperature: float | None = None
    max_output_tokens: int | None = None


class Usage(Sparse, frozen=True):
    """`input_tokens` includes the cached ones, and `output_tokens` includes reasoning."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class Tokens(Record, frozen=True):
    input: int
    output: int
    total: int


class UserMessage(Sparse, frozen=True):
    KIND: ClassVar[str] = "user.message"

    text: str
    request_id: str
    delivery: Literal["queue", "guide"] = "queue"
    selection: Selection | None = None
    params: Sampling | None = None
    retry_of: int | None = None


class AssistantMessage(Sparse, frozen=True):
    KIND: ClassVar[str] = "assistant.message"

    role: Literal["assistant"]
    content: tuple[Block, ...]
    input_seqs: tuple[int, ...]
    stop_reason: str
    provider: str
    model: str
    usage: Usage

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))

    @property
    def calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]


class ToolResult(Sparse, frozen=True):
    KIND: ClassVar[str] = "tool.result"

    tool_call_id: str
    tool_name: str
    content: tuple[Text | Image, ...]
    is_error: bool


Ending = Literal["done", "failed", "cancelled"]


class RunFinished(Sparse, frozen=True):
    KIND: ClassVar[str] = "run.finished"

    run_id: UUID
    input_seqs: tuple[int, ...]
    status: Ending
    turns: int
    tokens: Tokens
    stop_reason: str
    duration_ms: int
    error: str | None = None


Payload = UserMessage | AssistantMessage | ToolResult | RunFinished

_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    payload.KIND: msgspec.json.Decoder(payload) for payload in Payload.__args__
}


class Event(Record, frozen=True):
    """A committed entry of the log. The payload stays JSON until someone needs its fields."""

    seq: int
    kind: str
    payload: Raw
    at: datetime
    run_id: UUID | None

    def decode(self) -> Payload | None:
        """The typed payload, or None for a kind or shape that a later release added."""
        try:
            payload: Payload = _DECODERS[self.kind].decode(self.payload)
        except (KeyError, msgspec.ValidationError):
            return None
        return payload


PartialType = Literal["assistant.delta", "thinking.delta", "reset"]


class Partial(Sparse, frozen=True):
    """A piece of a reply in the making; never stored. `reset` voids the pieces so far."""

    type: PartialType
    delta: str = ""
