"""Decode checks a request, and makes room for it, before prefill is called or a byte is sent."""

import contextlib
import json

import pytest

from harness.fleet import Fleet
from harness.models import story
from harness.processes import eventually
from tests.support.answers import assert_same, joined, stream_lines

STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def small(tmp_path_factory, random_llama, _starting_plain_llama):
    """Only its decode worker has limits."""
    limits = ["--max-num-queued-reqs", 3, "--max-num-queued-tokens", 200, "--max-logprobs", 2]
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("small"))) as fleet:
        fleet.add_worker("prefill", random_llama)
        fleet.add_worker("decode", random_llama, vllm_flags=limits)
        fleet.wait_for("prefill", "decode")
        yield fleet


def open_stream(stack, server, prompt, salt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "cache_salt": salt, **STREAM}
    return stack.enter_context(server.http.stream("POST", "/v1/completions", json=body))


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": 3}, {"structured_outputs": {"regex": "("}}, {"logit_bias": {"999999": 1}}],
    ids=["over decode's own limit", "bad grammar", "bad logit bias"],
)
def test_request_that_decode_would_refuse_never_reaches_prefill(small, salt, fields):
    with small.counting():
        body = {"prompt": story(40), "cache_salt": salt, **fields}
        assert small.http.post("/v1/completions", json=body).status_code == 400
        served = small.document()["requests"][0]
    assert [stage["name"] for stage in served["stages"]] == ["render"]


@pytest.mark.parametrize(
    "lengths", [(20, 21, 22), (110, 111)], ids=["--max-num-queued-reqs", "--max-num-queued-tokens"]
)
def test_prompts_that_wait_for_prefill_count_against_decodes_limits(
    small, plain_llama, salt, lengths
):
    prompts = [story(length, skip) for skip, length in enumerate(lengths)]
    with small.counting(pulls=len(prompts)), contextlib.ExitStack() as stack:
        with small.processes["prefill"].frozen(only_children=True):
            admitted = [open_stream(stack, small, prompt, salt) for prompt in prompts]
            refused = open_stream(stack, small, story(30, 5), salt)
            assert [r.status_code for r in (*admitted, refused)] == [200] * len(prompts) + [503]
            assert json.loads(refused.read())["error"]["code"] == 503
        for prompt, response in zip(prompts, admitted, strict=True):
            chunks = [json.loads(line[6:]) for line in stream_lines(response) if "{" in line]
            expected = joined(plain_llama.complete(prompt, **STREAM))
            assert_same(joined(chunks)["choices"], expected["choices"])


def test_clients_that_leave_give_their_places_back(small, salt):
    with small.counting(), small.processes["prefill"].frozen(only_children=True):
        with contextlib.ExitStack() as stack:
            for skip in range(3):
                assert open_stream(stack, small, story(20, skip), salt).status_code == 200
            eventually(lambda: small.workers()["decode"]["running_requests"] == 3)
        eventually(lambda: small.workers()["decode"]["running_requests"] == 0)
    with small.counting(pulls=1):
        assert len(small.complete(story(20), n=3, temperature=1, cache_salt=salt)["choices"]) == 3
