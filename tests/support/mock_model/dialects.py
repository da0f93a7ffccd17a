"""How each API reads a request and words its frames and errors."""

import json
import re
import secrets

from tests.support.mock_model import validators


class Delta(dict):
    """A frame that carries a piece of the reply."""


def words(text):
    return re.findall(r"\s*\S+|\s+", text or "")


def text_of(content):
    if isinstance(content, list):
        return "\n\n".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


def argument_pieces(call):
    text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
    return [text[: len(text) // 2], text[len(text) // 2 :]]


class OpenAI:
    name = "openai"
    type = "openai-chat-completions"
    base_path = "/v1"
    path = "/v1/chat/completions"
    validate = staticmethod(validators.validate_openai)
    keep_alive = b": keep-alive\n\n"

    def read(self, body):
        """The system prompt, the (role, text) of each other message, and the tools' names."""
        messages = [(each["role"], text_of(each.get("content"))) for each in body["messages"]]
        system = messages.pop(0)[1] if messages[0][0] == "system" else ""
        return system, messages, [tool["function"]["name"] for tool in body.get("tools", [])]

    def too_long(self, tokens, window):
        message = f"This model's maximum context length is {window} tokens. You sent {tokens}."
        return validators.Rejection(message, code="context_length_exceeded")

    def error(self, status, message, code=None):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def encode(self, frame):
        return f"data: {json.dumps(frame)}\n\n".encode()

    def frames(self, say, body, usage):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "model": body["model"]}

        def chunk(finish_reason=None, **delta):
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            return head | {"created": 1, "choices": [choice], "usage": None}

        yield chunk(role="assistant", content="")
        for word in words(say.thinking):
            yield Delta(chunk(reasoning_content=word))
        for word in words(say.text):
            yield Delta(chunk(content=word))
        for index, call in enumerate(say.calls):
            start = {"id": call.id or f"call_{secrets.token_hex(8)}", "type": "function"}
            function = {"name": call.name, "arguments": ""}
            yield Delta(chunk(tool_calls=[{"index": index, **start, "function": function}]))
            for piece in argument_pieces(call):
                yield Delta(chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}]))
        yield chunk("tool_calls" if say.calls else "stop")
        if (body.get("stream_options") or {}).get("include_usage"):
            counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
            yield head | {"choices": [], "usage": counts | {"total_tokens": sum(usage)}}
        yield "[DONE]"


class Anthropic:
    name = "anthropic"
    type = "anthropic-messages"
    base_path = ""
    path = "/v1/messages"
    validate = staticmethod(validators.validate_anthropic)
    keep_alive = b': keep-alive\n\nevent: ping\ndata: {"type": "ping"}\n\n'
    error_types = {
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        529: "overloaded_error",
    }

    def read(self, body):
        messages = []
        for message in body["messages"]:
            content = message["content"]
            blocks = content if isinstance(content, list) else []
            results = [block for block in blocks if block["type"] == "tool_result"]
            messages += [("tool", text_of(result.get("content"))) for result in results]
            if not results or len(results) < len(blocks):
                messages.append((message["role"], text_of(content)))
        tools = [tool["name"] for tool in body.get("tools", [])]
        return text_of(body.get("system")), messages, tools

    def too_long(self, tokens, window):
        return validators.Rejection(f"prompt is too long: {tokens} tokens > {window} maximum")

    def error(self, status, message, code=None):
        kind = self.error_types.get(status, "api_error" if status >= 500 else None)
        error = {"type": kind or "invalid_request_error", "message": message}
        return {"type": "error", "error": error}

    def encode(self, frame):
        return f"event: {frame['type']}\ndata: {json.dumps(frame)}\n\n".encode()

    def frames(self, say, body, usage):
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        counts = {"input_tokens": usage[0], "output_tokens": 1}
        message |= {"model": body["model"], "stop_reason": None, "usage": counts}
        yield {"type": "message_start", "message": message}
        for index, (start, deltas) in enumerate(self.blocks(say, body["model"])):
            yield {"type": "content_block_start", "index": index, "content_block": start}
            for delta in deltas:
                yield Delta(type="content_block_delta", index=index, delta=delta)
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": "tool_use" if say.calls else "end_turn", "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage[1]}}
        yield {"type": "message_stop"}

    def blocks(self, say, model):
        if say.thinking is not None:
            deltas = [{"type": "thinking_delta", "thinking": word} for word in words(say.thinking)]
            seal = {"type": "signature_delta", "signature": validators.sign(model, say.thinking)}
            yield {"type": "thinking", "thinking": "", "signature": ""}, [*deltas, seal]
        if say.text:
            deltas = [{"type": "text_delta", "text": word} for word in words(say.text)]
            yield {"type": "text", "text": ""}, deltas
        for call in say.calls:
            call_id = call.id or f"toolu_{secrets.token_hex(8)}"
            pieces = argument_pieces(call)
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            yield {"type": "tool_use", "id": call_id, "name": call.name, "input": {}}, deltas


DIALECTS = {dialect.name: dialect for dialect in (OpenAI(), Anthropic())}
