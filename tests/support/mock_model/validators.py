"""What the real APIs refuse, as pure functions of a request's body.

Where providers differ these follow the strictest: roles must alternate, as many chat templates
demand, and past tool arguments must be JSON.
"""

import base64
import hashlib
import json
import re

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
COMMON_FIELDS = {
    *("model", "messages", "stream", "max_tokens", "temperature", "top_p", "metadata"),
    *("tools", "tool_choice", "service_tier"),
}
OPENAI_FIELDS = COMMON_FIELDS | {
    *("stream_options", "max_completion_tokens", "response_format", "parallel_tool_calls", "n"),
    *("seed", "stop", "user", "store", "reasoning_effort", "frequency_penalty", "presence_penalty"),
}
ANTHROPIC_FIELDS = COMMON_FIELDS | {
    *("system", "thinking", "output_config", "stop_sequences", "top_k", "cache_control"),
}
OPENAI_MESSAGE_FIELDS = {
    "system": set(),
    "user": set(),
    "assistant": {"tool_calls", "reasoning_content", "reasoning", "reasoning_details"},
    "tool": {"tool_call_id"},
}
ANTHROPIC_BLOCK_FIELDS = {
    "text": {"text", "cache_control"},
    "image": {"source", "cache_control"},
    "tool_result": {"tool_use_id", "content", "is_error", "cache_control"},
    "tool_use": {"id", "name", "input", "cache_control"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
}
ANTHROPIC_BLOCKS = {
    "system": {"text"},
    "user": {"text", "image", "tool_result"},
    "assistant": {"text", "tool_use", "thinking", "redacted_thinking"},
    "tool_result": {"text", "image"},
}


class Rejection(Exception):
    def __init__(self, message, status=400, code=None):
        super().__init__(message)
        self.status = status
        self.code = code


def sign(model, thinking):
    """The signature that `model` gives a thought. No other model accepts it."""
    return hashlib.sha256(json.dumps([model, thinking]).encode()).hexdigest()


def require(condition, message):
    if not condition:
        raise Rejection(message)


def only(fields, allowed, where):
    unknown = sorted(set(fields) - set(allowed))
    require(not unknown, f"{where}: unknown fields {unknown}")


def check_text(text, where):
    require(isinstance(text, str) and text.strip(), f"{where}: text must not be blank")


def check_image(mime, data, where):
    require(mime in IMAGE_TYPES, f"{where}: unsupported image type {mime}")
    require(base64.b64decode(data, validate=True), f"{where}: empty image")


def check_tools(tools, schema_field):
    names = [tool["name"] for tool in tools]
    require(len(set(names)) == len(names), "tools: names must be unique")
    for tool in tools:
        require(NAME.fullmatch(tool["name"]), f"tools: invalid name {tool['name']!r}")
        require(tool[schema_field].get("type") == "object", "tools: schema must be an object")


def check_common(body, fields, max_temperature):
    only(body, fields, "request")
    require(body.get("messages"), "messages: at least one is required")
    require(0 <= body.get("temperature", 0) <= max_temperature, "temperature: out of range")
    for limit in ("max_tokens", "max_completion_tokens"):
        require(body.get(limit, 1) >= 1, f"{limit}: must be at least 1")


def validate_openai(body):
    check_common(body, OPENAI_FIELDS, 2)
    require(not {"max_tokens", "max_completion_tokens"} <= set(body), "set only one token limit")
    if "tools" in body:
        require(body["tools"], "tools: must not be empty")
        require(all(tool["type"] == "function" for tool in body["tools"]), "tools: unknown type")
        check_tools([tool["function"] for tool in body["tools"]], "parameters")
    if body.get("response_format", {}).get("type") == "json_schema":
        require(NAME.fullmatch(body["response_format"]["json_schema"]["name"]), "bad schema name")
    follows = {
        "system": {None},
        "user": {None, "system", "assistant", "tool"},
        "assistant": {"user", "tool"},
        "tool": {"assistant", "tool"},
    }
    previous, unanswered, seen = None, set(), set()
    for index, message in enumerate(body["messages"]):
        where, role = f"messages[{index}]", message["role"]
        require(previous in follows.get(role, ()), f"{where}: {role} cannot follow {previous}")
        only(message, {"role", "content"} | OPENAI_MESSAGE_FIELDS[role], where)
        if role == "tool":
            require(message["tool_call_id"] in unanswered, f"{where}: answers no open tool call")
            unanswered.remove(message["tool_call_id"])
        else:
            require(not unanswered, f"{where}: tool calls have no result: {unanswered}")
        if "tool_calls" in message:
            require(message["tool_calls"], f"{where}: tool_calls must not be empty")
            for call in message["tool_calls"]:
                check_openai_call(call, where)
                require(call["id"] not in seen, f"{where}: duplicate tool call id {call['id']}")
                seen.add(call["id"])
                unanswered.add(call["id"])
        if message.get("content") is not None or "tool_calls" not in message:
            check_openai_content(message.get("content"), role, where)
        previous = role
    require(not unanswered, f"tool calls have no result: {unanswered}")
    require(previous in ("user", "tool"), "the last message must be a user's or a tool's")


def check_openai_call(call, where):
    only(call, {"id", "type", "function", "extra_content"}, where)
    require(call["type"] == "function", f"{where}: unknown tool call type")
    require(1 <= len(call["id"]) <= 40, f"{where}: a tool call id has 1 to 40 characters")
    require(NAME.fullmatch(call["function"]["name"]), f"{where}: invalid function name")
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        arguments = None
    require(isinstance(arguments, dict), f"{where}: arguments must be a JSON object")


def check_openai_content(content, role, where):
    if not isinstance(content, list):
        check_text(content, where)
        return
    require(content, f"{where}: content must not be empty")
    for part in content:
        if part["type"] == "text":
            check_text(part["text"], where)
        else:
            require(role == "user", f"{where}: only user messages may hold images")
            url = re.fullmatch(r"data:(.*);base64,(.*)", part["image_url"]["url"])
            require(url, f"{where}: invalid image URL")
            check_image(url[1], url[2], where)


def validate_anthropic(body):
    check_common(body, ANTHROPIC_FIELDS, 1)
    require("max_tokens" in body, "max_tokens: Field required")
    check_tools(body.get("tools", []), "input_schema")
    if output_format := body.get("output_config", {}).get("format"):
        schema = output_format["schema"]
        is_closed = schema.get("type") != "object" or schema.get("additionalProperties") is False
        require(is_closed, "output_config.format: additionalProperties must be false")
    marked = list(body.get("tools", []))
    if "system" in body:
        marked += check_blocks(body["system"], "system", body["model"], "system")
    unanswered, seen = [], set()
    for index, message in enumerate(body["messages"]):
        where, role = f"messages.{index}", message["role"]
        only(message, {"role", "content"}, where)
        require(role == ("user", "assistant")[index % 2], f"{where}: roles must alternate")
        blocks = check_blocks(message["content"], role, body["model"], where)
        marked += blocks
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(results) == sorted(unanswered), f"{where}: each tool_use needs one result")
        leading = {block["type"] for block in blocks[: len(results)]}
        require(leading <= {"tool_result"}, f"{where}: tool results must come first")
        require("thinking" not in blocks[-1]["type"], f"{where}: the final block is thinking")
        unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in unanswered:
            require(call_id not in seen, f"{where}: tool_use ids must be unique")
            seen.add(call_id)
    require(body["messages"][-1]["role"] == "user", "the conversation must end with a user message")
    require(sum("cache_control" in each for each in marked) <= 4, "at most 4 cache_control marks")


def check_blocks(content, owner, model, where):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    require(blocks, f"{where}: content must not be empty")
    for block in blocks:
        kind = block["type"]
        require(kind in ANTHROPIC_BLOCKS[owner], f"{where}: {kind} is not allowed in {owner}")
        only(block, {"type"} | ANTHROPIC_BLOCK_FIELDS[kind], where)
        if kind == "text":
            check_text(block["text"], where)
        elif kind == "image":
            check_image(block["source"]["media_type"], block["source"]["data"], where)
            require(len(block["source"]["data"]) <= 5 * 2**20, f"{where}: image exceeds 5 MB")
        elif kind == "thinking":
            is_genuine = block.get("signature") == sign(model, block["thinking"])
            require(is_genuine, f"{where}: Invalid `signature` in `thinking` block")
        elif kind == "redacted_thinking":
            require(block["data"] == sign(model, None), f"{where}: Invalid `data` in {kind}")
        elif kind == "tool_use":
            require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"{where}: invalid tool_use id")
            require(NAME.fullmatch(block["name"]), f"{where}: invalid tool name")
            require(isinstance(block["input"], dict), f"{where}: input must be an object")
        elif block.get("content") or block.get("is_error"):
            check_blocks(block.get("content"), "tool_result", model, where)
    return blocks
