"""A prompt as the body of a Messages request."""

import re

from anthropic import transform_schema

from keeld.agent.providers.call import MAX_IMAGE_BYTES, Prompt, ProviderError, ToolSpec, UserTurn
from keeld.agent.providers.rendering import (
    NOTHING,
    CallIds,
    Json,
    base64,
    is_blank,
    is_own,
    sendable,
    tool_name,
)
from keeld.config.schema import Provider
from keeld.events import AssistantMessage, Image, Text, Thinking

_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")
_DEFAULT_MAX_TOKENS = 8192


def render(prompt: Prompt, settings: Provider) -> Json:
    messages = _messages(prompt)
    body: Json = {
        "model": prompt.model,
        "max_tokens": prompt.params.max_output_tokens or _default_limit(prompt, settings),
        "messages": messages,
        "stream": True,
    }
    if not is_blank(prompt.system):
        body["system"] = [{"type": "text", "text": prompt.system}]
    if prompt.params.temperature is not None:
        body["temperature"] = prompt.params.temperature
    if prompt.tools:
        body["tools"] = [_tool(spec) for spec in prompt.tools]
    if settings.prompt_caching:
        # One mark ends what all of an agent's sessions share, the other this session so far.
        for blocks in (body.get("system") or body.get("tools"), messages[-1]["content"]):
            if blocks:
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
    body |= prompt.params.extra_body
    if prompt.output_schema is not None:
        body["output_config"] = (body.get("output_config") or {}) | _format(prompt.output_schema)
    return body


def _default_limit(prompt: Prompt, settings: Provider) -> int:
    """The limit counts against the context window, so it must leave a small one some room."""
    model = settings.models.get(prompt.model)
    if model and model.context_window:
        return min(_DEFAULT_MAX_TOKENS, model.context_window // 4 or 1)
    return _DEFAULT_MAX_TOKENS


def _format(schema: Json) -> Json:
    try:
        return {"format": {"type": "json_schema", "schema": transform_schema(schema)}}
    except (ValueError, TypeError, AssertionError) as error:
        message = f"the provider cannot take this output schema: {error}"
        raise ProviderError(message, transient=False) from error


def _tool(spec: ToolSpec) -> Json:
    schema = {"type": "object"} | spec.parameters
    return {"name": spec.name, "description": spec.description, "input_schema": schema}


def _messages(prompt: Prompt) -> list[Json]:
    messages: list[Json] = []
    ids = CallIds(_CALL_ID)
    for message in prompt.messages:
        if isinstance(message, UserTurn):
            role, blocks = "user", _parts(message.content)
        elif isinstance(message, AssistantMessage):
            role, blocks = "assistant", _assistant(message, is_own(message, prompt), ids)
        else:
            result = {
                "type": "tool_result",
                "tool_use_id": ids[message.tool_call_id],
                "content": _parts(message.content),
                "is_error": message.is_error,
            }
            role, blocks = "user", [result]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return messages


def _parts(parts: tuple[Text | Image, ...]) -> list[Json]:
    return [_part(part) for part in sendable(parts, MAX_IMAGE_BYTES) or [Text(NOTHING)]]


def _part(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.mime, "data": base64(part)}
    return {"type": "image", "source": source}


def _assistant(message: AssistantMessage, own: bool, ids: CallIds) -> list[Json]:
    blocks: list[Json] = []
    for block in message.content:
        if isinstance(block, Text):
            if not is_blank(block.text):
                blocks.append({"type": "text", "text": block.text})
        elif isinstance(block, Thinking):
            data = block.provider_data if own and block.provider_data else {}
            if "redacted" in data:
                blocks.append({"type": "redacted_thinking", "data": data["redacted"]})
            elif "signature" in data:
                blocks.append(
                    {"type": "thinking", "thinking": block.thinking, "signature": data["signature"]}
                )
        else:
            call_id, name = ids.assign(block, own), tool_name(block)
            blocks.append(
                {"type": "tool_use", "id": call_id, "name": name, "input": block.arguments}
            )
    # A reply that was cut off can end in thinking, which the API refuses to be sent.
    while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
        blocks.pop()
    return blocks
