"""Streams that lose their decode worker.

The link is cut after a chosen event. A worker keeps nothing of a stream that it has lost, so the
same one serves as its successor. test_chaos.py kills workers outright.
"""

import json

import pytest

from harness.models import story
from kvrelay.cli.trial import relay_once
from kvrelay.net import rpc
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.journal_pb2 import Journal
from tests.support.answers import assert_same, joined

STREAM = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 12}
SEEDED = {"temperature": 1.0, "seed": 7}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def moved(fleet, ask, after, **counters):
    with fleet.counting(**counters):
        fleet.relay.cut_after(after)
        chunks = ask()
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    return chunks


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({}, "continued"),
        ({"echo": True, "min_tokens": 12, "repetition_penalty": 1.3}, "continued"),
        ({"logprobs": 2, "frequency_penalty": 1.0}, "replayed"),
        (SEEDED | {"n": 2}, "replayed"),
    ],
    ids=["greedy", "echo and safe penalty", "logprobs and unsafe penalty", "two seeded choices"],
)
def test_completion_goes_on_with_nothing_repeated_or_missing(fleet, plain, salt, options, how):
    options = STREAM | options | {"cache_salt": salt}
    chunks = moved(fleet, lambda: fleet.complete(story(20), **options), 4, pulls=2, **{how: 1})
    assert_same(joined(chunks), joined(plain.complete(story(20), **options)))


@pytest.mark.slow
def test_each_prompt_of_a_batch_goes_on_even_one_that_had_ended(fleet, plain, salt):
    prompts = ["One, two, three,", "The capital of France is"]
    options = STREAM | {"cache_salt": salt, "stop": [" four"]}
    chunks = moved(
        fleet,
        lambda: fleet.complete(prompts, **options),
        6,
        pulls=2,
        ended_at_first_token=1,
        continued=2,
    )
    assert_same(joined(chunks), joined(plain.complete(prompts, **options)))


def test_stop_string_that_straddles_the_move_is_found(fleet, plain, salt):
    options = STREAM | {"cache_salt": salt, "stop": ["four, five, six"]}
    chunks = moved(
        fleet, lambda: fleet.complete("One, two, three,", **options), 2, pulls=2, continued=1
    )
    expected = plain.complete("One, two, three,", **options)
    assert chunks[-2]["choices"][0]["stop_reason"] == "four, five, six"
    assert_same(joined(chunks), joined(expected))


@pytest.mark.slow
def test_character_that_straddles_the_move_is_whole(fleet, plain, salt):
    prompt, options = "🦀" * 6, STREAM | {"cache_salt": salt, "max_tokens": 9}
    chunks = moved(fleet, lambda: fleet.complete(prompt, **options), 1, pulls=2, continued=1)
    assert (chunks[0]["choices"][0]["text"], joined(chunks)["choices"][0]["text"][0]) == ("", "🦀")
    assert_same(joined(chunks), joined(plain.complete(prompt, **options)))


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({}, "continued"),
        ({"tools": TOOLS, "tool_choice": "required", "max_tokens": 40}, "replayed"),
    ],
    ids=["text", "tool call"],
)
@pytest.mark.slow
def test_chat_goes_on(fleet, plain, salt, options, how):
    options = STREAM | options | {"cache_salt": salt}
    chunks = moved(fleet, lambda: fleet.chat(QUESTION, **options), 3, pulls=2, **{how: 1})
    assert_same(joined(chunks), joined(plain.chat(QUESTION, **options)))
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    assert sum(bool(delta["role"]) for delta in deltas) == 1


@pytest.mark.parametrize(
    ("options", "how"), [({}, "continued"), ({"presence_penalty": 0.5}, "replayed")]
)
@pytest.mark.slow
def test_unseeded_sampling_goes_on_from_the_very_tokens_that_were_sent(fleet, salt, options, how):
    options = STREAM | options | {"temperature": 1.5, "ignore_eos": True, "return_token_ids": True}
    chunks = moved(
        fleet, lambda: fleet.complete(story(20), cache_salt=salt, **options), 4, pulls=2, **{how: 1}
    )
    token_ids = [t for chunk in chunks[:-1] for t in chunk["choices"][0]["token_ids"]]
    assert len(token_ids) == chunks[-1]["usage"]["completion_tokens"] == 12


def test_replay_gives_the_sent_tokens_whatever_it_would_have_drawn(fleet, salt):
    worker = fleet.workers()["decode-1"]

    def relay(seed, journal=b""):
        body = {"prompt": story(8), "cache_salt": salt, **STREAM, **SEEDED, "seed": seed}
        body |= {"return_token_ids": True, "ignore_eos": True}
        headers = [b"content-type", b"application/json"]
        start = pb.Start(
            method="POST",
            path="/v1/completions",
            headers=headers,
            body=json.dumps(body).encode(),
            window_bytes=1 << 20,
            journal=journal,
        )
        return relay_once(worker["endpoint"], start, rpc.OPEN)

    with fleet.counting(no_prefill_worker=2, replayed=1):
        journal = b"".join(event.body.journal for event in relay(1)[:7])
        rest = relay(2, journal)
    sent = Journal.FromString(journal)
    whole = Journal.FromString(journal + b"".join(event.body.journal for event in rest))
    assert len(sent.sent) > 1
    assert sum(len(step.token_ids) for step in whole.steps) == STREAM["max_tokens"]
    assert b'"error"' not in b"".join(event.body.data for event in rest)
