"""What `Client` sends for its arguments, and which of them it refuses."""

import asyncio
import json
import re
import time

import grpc
import pytest

from kvrelay.v1 import gateway_pb2 as pb
from tests.support.front import until

HELLO = [{"role": "user", "content": "Hello"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
PARTS = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]


async def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        await asyncio.to_thread(lambda: list(call(*arguments, **options)))
    return raised.value


async def sent(front, method, *arguments, **options):
    """The body that reaches a worker, which then fails the call."""
    app = await front.add_worker("d")
    await failure(getattr(front.grpc, method), *arguments, **options)
    return json.loads(app.bodies[-1])


@pytest.mark.parametrize("method", ["generate", "generate_stream", "chat", "chat_stream"])
async def test_timeout_ends_the_call_and_its_generation(front, method):
    async def silent(scope, receive, send):
        await receive()
        events.append((await receive())["type"])

    events = []
    await front.add_worker("d", app=silent)
    started_s = time.monotonic()
    error = await failure(
        getattr(front.grpc, method), HELLO if "chat" in method else "a", timeout=1
    )
    assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert time.monotonic() - started_s < 10  # The client's own default is 20.
    await until(lambda: events == ["http.disconnect"])


async def test_timeout_of_zero_is_a_deadline_too(front):
    await front.add_worker("d")
    assert (await failure(front.grpc.models, timeout=0)).code() == grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.parametrize(
    ("method", "argument", "options", "words"),
    [
        ("generate", "a", {"max_token": 1}, "Did you mean `max_tokens`?"),
        ("generate_stream", "a", {"timeout_s": 1}, "Did you mean `timeout`?"),
        ("generate", "a", {"zzz": 1}, 'extra_body={"zzz": ...}'),
        ("generate", "a", {"tools": [TOOL]}, "Only chat() has it"),
        ("chat_stream", HELLO, {"suffix": "a"}, "Only generate() has it"),
        ("generate", "a", {"prompt_logprobs": 0}, "echo=True"),
        ("chat", HELLO, {"return_prompt_text": True}, "use the HTTP API"),
        ("chat", HELLO, {"kv_transfer_params": {}}, "leave it out"),
        ("chat", HELLO, {"stream_interval": 4}, "call chat_stream()"),
        ("chat", HELLO, {"regex": "a", "json_schema": {}}, "either `json_schema` or `regex`"),
        ("chat", HELLO, {"priority": 1, "extra_body": {"priority": 2}}, "given twice"),
        ("chat", HELLO, {"priority": 1, "extra_json": '{"priority": 2}'}, "given twice"),
        ("chat", HELLO, {"tools": [TOOL, {"name": "a"}]}, "all `tools` in OpenAI's form"),
        ("chat", [{"role": "user", "contnet": "a"}], {}, "Did you mean `content`?"),
        ("chat", "Hello", {}, "a list of messages"),
    ],
)
async def test_what_would_do_nothing_is_refused_with_a_cure(
    front, method, argument, options, words
):
    with pytest.raises(TypeError, match=re.escape(words)):
        getattr(front.grpc, method)(argument, timeout=0, **options)


async def test_fields_of_every_origin_join_in_one_body(front):
    options = {"sampling": pb.Sampling(seed=1), "top_k": 2, "stop": "ab", "priority": 3}
    options |= {"extra_body": {"new": 4}, "extra_json": '{"newer": 5}', "prompt_logprobs": None}
    assert await sent(front, "generate", "a", timeout=20, **options) == {
        "prompt": ["a"],
        "stream": False,
        "stop": ["ab"],
        "seed": 1,
        "top_k": 2,
        "priority": 3,
        "new": 4,
        "newer": 5,
    }


async def test_chat_in_openais_form_reaches_the_worker_unchanged(front):
    called = {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None}
    body = {
        "messages": [{"role": "user", "content": PARTS}, called, RESULT],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "logprobs": True,
        "top_logprobs": 2,
    }
    assert await sent(front, "chat", **body) == body | {"stream": False}


async def test_earlier_answer_may_stand_among_messages_in_openais_form(front):
    call = pb.ToolCall(id="1", name="weather", arguments="{}")
    question = {"role": "user", "content": PARTS}
    messages = iter([question, pb.ChatMessage(role="assistant", tool_calls=[call]), RESULT])
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert (await sent(front, "chat_stream", messages))["messages"] == [question, called, RESULT]


async def test_messages_in_both_places_are_refused(front):
    error = await failure(front.grpc.chat, HELLO, extra_body={"messages": HELLO})
    assert "may not set `messages`" in error.details()
