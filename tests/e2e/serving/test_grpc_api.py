"""Through the gRPC client, the fleet says what one plain vLLM server says over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness.models import blocks_for, story
from harness.processes import eventually
from tests.support.answers import assert_same

QUESTION = [{"role": "user", "content": "What is the weather like in Paris?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 2}


def from_grpc(chunks):
    choices = {}
    for chunk in chunks:
        for part in chunk.choices:
            choice = choices.setdefault(part.index, {"text": "", "logprobs": []})
            choice["text"] += part.text if hasattr(part, "text") else part.message.content
            choice["finish_reason"] = part.finish_reason
            for entry in part.logprobs:
                logprob = entry.logprob if entry.HasField("logprob") else None
                alternatives = {a.token: a.logprob for a in entry.alternatives}
                choice["logprobs"].append([entry.token, logprob, alternatives])
    usage = chunks[-1].usage
    return choices, [usage.prompt_tokens, usage.completion_tokens, usage.total_tokens]


def from_http(answer):
    choices = {}
    for choice in answer["choices"]:
        logprobs = choice["logprobs"]
        if "message" in choice:
            text = choice["message"]["content"]
            rows = [
                [e["token"], e["logprob"], {a["token"]: a["logprob"] for a in e["top_logprobs"]}]
                for e in logprobs["content"]
            ]
        else:
            text = choice["text"]
            columns = (logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
            rows = [[token, p, top or {}] for token, p, top in zip(*columns, strict=True)]
        reason = choice["finish_reason"]
        choices[choice["index"]] = {"text": text, "logprobs": rows, "finish_reason": reason}
    return choices, [answer["usage"][f"{n}_tokens"] for n in ("prompt", "completion", "total")]


def generate(fleet, stream, prompt, **options):
    if stream:
        return list(fleet.grpc.generate_stream(prompt, **options))
    return [fleet.grpc.generate(prompt, **options)]


def assert_equal(chunks, expected):
    assert_same(list(from_grpc(chunks)), list(from_http(expected)))


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([10], {"min_tokens": 8}),
        ([32, 33, 34], {}),
        ([20], {"temperature": 1.0, "seed": 3, "n": 2}),
        ([30], {"stop": " the", "max_tokens": 16}),
    ],
    ids=["short", "block edge", "seeded choices", "stop"],
)
def test_generate(fleet, plain, salt, stream, lengths, options):
    prompts, options = [story(n, skip=n) for n in lengths], GREEDY | options | {"cache_salt": salt}
    with fleet.counting(pulls=len(lengths), pulled_blocks=sum(map(blocks_for, lengths))):
        chunks = generate(fleet, stream, prompts, **options)
    assert_equal(chunks, plain.complete(prompts, **options))
    assert (len(chunks) > 1) == stream


def test_prefix_that_decode_holds_is_reported_as_cached(fleet, plain, salt):
    options = GREEDY | {"cache_salt": salt}
    with fleet.counting(pulls=2, pulled_blocks=2 + 1):
        cold, warm = (fleet.grpc.generate(story(n), **options) for n in (40, 60))
    assert_equal([warm], plain.complete(story(60), **options))
    assert cold.usage.HasField("cached_tokens")
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 32)


def test_concurrent_calls(fleet, plain, salt):
    def check(index, max_tokens):
        options = GREEDY | {"max_tokens": max_tokens, "cache_salt": salt}
        chunks = generate(fleet, index % 2, story(20, index), **options)
        assert_equal(chunks, plain.complete(story(20, index), **options))

    with fleet.counting(pulls=3), ThreadPoolExecutor() as pool:
        list(pool.map(check, range(3), (20, 2, 8)))


def test_echo_with_logprobs(fleet, plain, salt):
    options = GREEDY | {"echo": True, "cache_salt": salt}
    with fleet.counting(prompt_logprobs=1):
        answer = fleet.grpc.generate("The lighthouse keeper", **options)
    assert_equal([answer], plain.complete("The lighthouse keeper", **options))


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
def test_chat_with_a_schema(fleet, plain, salt, stream):
    options = GREEDY | {"cache_salt": salt, "max_tokens": 16}
    with fleet.counting(pulls=1):
        call = fleet.grpc.chat_stream if stream else fleet.grpc.chat
        answer = call(QUESTION, json_schema=SCHEMA, **options)
        chunks = list(answer) if stream else [answer]
    options |= {"logprobs": True, "top_logprobs": 2, "structured_outputs": {"json": SCHEMA}}
    assert_equal(chunks, plain.chat(QUESTION, **options))


def test_tool_call(fleet, plain, salt):
    options = {"tool_choice": "required", "temperature": 0, "max_tokens": 32, "cache_salt": salt}
    with fleet.counting(pulls=1):
        tool = {"name": "weather", "parameters_json": json.dumps(SCHEMA), "strict": True}
        choice = fleet.grpc.chat(QUESTION, tools=[tool], **options).choices[0]
    tool = {
        "type": "function",
        "function": {"name": "weather", "parameters": SCHEMA, "strict": True},
    }
    expected = plain.chat(QUESTION, tools=[tool], **options)["choices"][0]
    calls = [{"name": c.name, "arguments": c.arguments} for c in choice.message.tool_calls]
    assert calls == [call["function"] for call in expected["message"]["tool_calls"]]
    assert calls
    assert choice.finish_reason == expected["finish_reason"]


def test_chat_in_openais_form(fleet, plain, salt):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]},
        {"role": "assistant", "content": "I will look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Rain"}]},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    options = GREEDY | {"logprobs": True, "top_logprobs": 2, "tools": tools, "cache_salt": salt}
    with fleet.counting(pulls=1):
        answer = fleet.grpc.chat(messages, timeout=60, **options)
    assert_equal([answer], plain.chat(messages, **options))


def test_other_fields_of_the_http_api_pass_through(fleet, salt):
    with fleet.counting(pulls=1):
        options = {"return_token_ids": True, "allowed_token_ids": [100], "cache_salt": salt}
        answer = fleet.grpc.generate(story(20), max_tokens=3, **options)
    assert answer.choices[0].token_ids == [100] * 3


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"max_tokens": 5000}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"logit_bias": {"999999": 1}}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"model": "nobody"}, grpc.StatusCode.NOT_FOUND),
    ],
)
def test_error_carries_vllms_message(fleet, plain, stream, options, code):
    with fleet.counting(), pytest.raises(grpc.RpcError) as raised:
        generate(fleet, stream, story(20), **options)
    expected = plain.http.post("/v1/completions", json={"prompt": story(20)} | options).json()
    assert (raised.value.code(), raised.value.details()) == (code, expected["error"]["message"])


def test_cancelling_a_stream_stops_the_engine(fleet, salt):
    # Left alone, these choices would take minutes.
    options = {"max_tokens": 480, "n": 32, "ignore_eos": True, "cache_salt": salt}
    with fleet.counting(pulls=1):
        chunks = fleet.grpc.generate_stream(story(20), **options)
        next(chunks)
        eventually(lambda: fleet.workers()["decode-1"]["running_requests"] == 1)
        chunks.close()


def test_models(fleet):
    assert fleet.grpc.models() == ["model"]
