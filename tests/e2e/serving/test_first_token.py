"""Streams that begin with the token that prefill sampled."""

import pytest

from harness.models import story
from tests.support.answers import assert_same, joined

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def test_first_token_arrives_while_the_pull_is_still_held(fleet, plain, salt):
    options = {"model": "model", "prompt": story(64), "temperature": 0, "max_tokens": 8}
    with fleet.counting(pulls=1, pulled_blocks=2):
        with fleet.meddler.fault("hold"):
            stream = fleet.openai.completions.create(
                stream=True, extra_body={"cache_salt": salt}, timeout=15, **options
            )
            first = next(stream).choices[0].text
            assert fleet.meddler.holding.wait(60)
        rest = "".join(chunk.choices[0].text for chunk in stream)
    assert first + rest == plain.complete(story(64))["choices"][0]["text"]


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {"500": 100, "600": 99}, "repetition_penalty": 2.0},
        {"allowed_token_ids": [500, 600, 700], "temperature": 1.0, "top_k": 1},
        {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"max_tokens": 2, "echo": True, "return_token_ids": True},
    ],
    ids=["bias", "allowed tokens", "end ignored", "two tokens"],
)
def test_prefill_samples_as_the_client_asked(fleet, plain, salt, options):
    options = STREAM | options | {"cache_salt": salt}
    with fleet.counting(pulls=1, pulled_blocks=2):
        answer = fleet.complete(story(33), **options)
    assert_same(joined(answer), joined(plain.complete(story(33), **options)))


def test_decode_samples_a_first_token_that_must_not_end_the_text(fleet, plain, salt):
    options = STREAM | {"logit_bias": {"2": 100}, "min_tokens": 3, "cache_salt": salt}
    with fleet.counting(pulls=1, pulled_blocks=1):
        answer = fleet.complete(story(33), **options)
    assert_same(joined(answer), joined(plain.complete(story(33), **options)))


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 1},
        {"logit_bias": {"2": 100}},
        {"logit_bias": {"500": 100}, "stop_token_ids": [500]},
        {"stop": [" "], "include_stop_str_in_output": True},
    ],
    ids=["length", "end of text", "stop token", "stop string"],
)
@pytest.mark.parametrize("how", [STREAM, {}], ids=["streamed", "unstreamed"])
def test_answer_that_ends_at_its_first_token_needs_no_pull(fleet, plain, salt, options, how):
    options = how | options | {"cache_salt": salt}
    with fleet.counting(ended_at_first_token=1):
        answer = fleet.complete("The capital of France is", **options)
    assert_same(answer, plain.complete("The capital of France is", **options))


def test_one_unstreamed_token_needs_no_pull(fleet, plain, salt):
    options = {"max_tokens": 1, "cache_salt": salt}
    messages = [{"role": "user", "content": "Is ice cold? Say yes or no."}]
    with fleet.counting(ended_at_first_token=2):
        answers = fleet.complete(story(70), **options), fleet.chat(messages, **options)
    assert_same(answers[0], plain.complete(story(70), **options))
    assert_same(answers[1], plain.chat(messages, **options))


def test_pull_that_fails_after_the_first_token_is_recomputed_from_it(fleet, plain, salt):
    with fleet.counting(pull_failed=1), fleet.meddler.fault("cut"):
        answer = fleet.complete(story(40), cache_salt=salt, **STREAM)
    assert_same(joined(answer), joined(plain.complete(story(40), cache_salt=salt, **STREAM)))


def test_unseeded_first_token_is_drawn_and_not_the_likeliest(fleet, salt):
    options = {
        "temperature": 2.0,
        "max_tokens": 1,
        "ignore_eos": True,
        "cache_salt": salt,
        **STREAM,
    }
    with fleet.counting(ended_at_first_token=6):
        texts = {
            joined(fleet.complete(story(5), **options))["choices"][0]["text"] for _ in range(6)
        }
    assert len(texts) > 1
