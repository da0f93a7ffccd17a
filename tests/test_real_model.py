"""Opt-in: docs/development.md says how to start a model server for it."""

import os

import pytest

from tests.support.node import TENANT, kinds, ok, payloads, replies

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600)]

QUESTIONS = [
    "My name is Ada. Greet me in one sentence.",
    "What is the capital of France?",
    "What is my name?",
]


def test_a_real_model_streams_several_turns_and_its_usage_is_recorded(make_node):
    url = os.environ.get("KEELD_TEST_MODEL_URL", "http://127.0.0.1:8000/v1")
    model = os.environ.get("KEELD_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    provider = {"type": "openai-chat-completions", "base_url": url, "models": {model: {}}}
    node = make_node(
        providers={"local": provider | {"retry_for_ms": 0}},
        agents={"default": {"params": {"temperature": 0, "max_output_tokens": 40}}},
    ).start()
    session, used = node.session(), []
    with node.stream(session, partials=1) as frames:
        for question in QUESTIONS:
            node.say(session, question)
            seen = frames.until("run.finished")
            assert seen[-1]["payload"]["status"] == "done", seen[-1]
            partials = payloads(seen, "partial")
            deltas = [each["delta"] for each in partials if each["type"] == "assistant.delta"]
            [message] = payloads(seen, "assistant.message")
            used.append(message["usage"])
            print(f"{question!r} -> {replies(seen)[0]!r}: {len(deltas)} deltas, {used[-1]}")
            assert len(deltas) > 1
            assert replies(seen) == ["".join(deltas)]
            assert used[-1]["outputTokens"] > 0

    assert kinds(node.events(session)) == ["user.message", "assistant.message", "run.finished"] * 3
    first, second, third = (usage["inputTokens"] for usage in used)
    assert 0 < first < second < third  # each call carried the turns before it
    totals = ok(node.get(f"/v1/tenants/{TENANT}/usage"))["totals"]
    for key in ("inputTokens", "outputTokens"):
        assert totals[key] == sum(usage[key] for usage in used)
