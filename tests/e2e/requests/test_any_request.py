"""Requests drawn from all of vLLM's sampling parameters, on workers whose flags differ.

The plain server has the decode worker's flags, since those are the ones that must rule.
"""

import contextlib
import json
import random
from collections import defaultdict

import pytest
from vllm.sampling_params import SamplingParams

from harness.fleet import Fleet, PlainServer
from harness.models import story
from kvrelay_worker import vllm_sampling
from tests.support.answers import assert_same

pytestmark = pytest.mark.slow

# Only decode takes it for an end of text, and only prefill the next.
DECODES_END, PREFILLS_END = 888, 999
FEW = [DECODES_END, PREFILLS_END, 2, 300, 301]
# For each parameter, the request's fields that set it. Some values are ones that vLLM refuses.
VALUES = {
    "n": [{"n": 2, "temperature": 1.0, "seed": 1}],
    "seed": [{"temperature": 1.3, "seed": 5}, {"seed": 6}],
    "temperature": [{"temperature": 0.7, "top_k": 1}],
    "top_k": [{"top_k": 1}],
    "top_p": [{"top_p": 0.5}],
    "min_p": [{"min_p": 0.2}],
    "presence_penalty": [{"presence_penalty": 1.5}],
    "frequency_penalty": [{"frequency_penalty": -1.5}],
    "repetition_penalty": [{"repetition_penalty": 1.7}],
    "max_tokens": [{"max_tokens": 1}, {"max_tokens": 2}, {"max_tokens": 9999}],
    "min_tokens": [{"min_tokens": 1}, {"min_tokens": 5}],
    "ignore_eos": [{"ignore_eos": True}],
    "stop": [{"stop": ["e"]}, {"stop": ["t", " a"]}],
    "include_stop_str_in_output": [{"stop": ["e"], "include_stop_str_in_output": True}],
    "stop_token_ids": [{"stop_token_ids": [300]}],
    "allowed_token_ids": [{"allowed_token_ids": ids} for ids in (FEW, FEW[:1], FEW[1:2], [])],
    "logit_bias": [{"logit_bias": {str(token): 100}} for token in (*FEW, 10**6)],
    "bad_words": [{"bad_words": ["the", "of"]}],
    "logprobs": [{"logprobs": 0}, {"logprobs": 2}, {"logprobs": 4}],
    "logprob_token_ids": [{"logprobs": 1, "logprob_token_ids": [300, 301]}],
    "prompt_logprobs": [{"prompt_logprobs": 1}, {"echo": True, "logprobs": 1}],
    "skip_special_tokens": [{"skip_special_tokens": False}],
    "spaces_between_special_tokens": [{"spaces_between_special_tokens": False}],
    "structured_outputs": [
        {"structured_outputs": {"regex": "[a-f]{20}"}},
        {"structured_outputs": {"choice": ["yes indeed", "not at all"]}},
    ],
    "repetition_detection": [{"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}],
    "thinking_token_budget": [{"thinking_token_budget": 3}],
    "extra_args": [{"vllm_xargs": {"anything": 1}}],
    "stream_interval": [{"stream_interval": 3}],
    "watermarking": [{"watermarking": False}],
    "routed_experts_prompt_start": [{"routed_experts_prompt_start": 2}],
}
# No field of a completion request sets these.
INTERNAL = {
    *("detokenize", "flat_logprobs", "output_kind", "output_text_buffer_length", "skip_clone"),
    *("skip_reading_prefix_cache", "trace_decode_token_ids"),
    *("prompt_logprob_token_ids", "prompt_logprob_start"),
}


def test_every_sampling_parameter_is_drawn():
    known = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert known - INTERNAL - set(VALUES) == set()


@pytest.fixture(scope="module")
def servers(tmp_path_factory, random_llama):
    folder = tmp_path_factory.mktemp("differing")

    def ending_on(token_id):
        (own := folder / str(token_id)).mkdir()
        (own / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, token_id]}))
        return ["--generation-config", own]

    flags = [*ending_on(DECODES_END), "--max-logprobs", 3]
    with (
        contextlib.closing(PlainServer(random_llama, folder, flags)) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        others = [*ending_on(PREFILLS_END), "--max-logprobs", 0, "--max-model-len", 256]
        fleet.add_worker("prefill", random_llama, vllm_flags=others)
        fleet.relay = fleet.add_meddled_decode_worker("decode", random_llama, vllm_flags=flags)
        fleet.wait_for("prefill", "decode")
        yield fleet, plain.wait_until_ready()


def answer_of(server, body):
    """The status, and all that the body says, however a stream was cut into events."""
    response = server.http.post("/v1/completions", json=body)
    if response.headers["content-type"] == "application/json":
        return response.status_code, response.json()
    choices, rest = defaultdict(lambda: defaultdict(list)), []
    for line in response.text.split("\n\n"):
        chunk = json.loads(line[6:]) if line.startswith("data: {") else {"line": line}
        for part in chunk.get("choices") or ():
            choice = choices[part["index"]]
            choice["text"] += part["text"]
            choice["token_ids"] += part["token_ids"] or ()
            choice["logprobs"] += (part["logprobs"] or {}).get("token_logprobs", ())
            choice["ending"] = [part["finish_reason"], part["stop_reason"]]
        rest += [] if chunk.get("choices") else [chunk]
    return response.status_code, {"choices": {k: dict(v) for k, v in choices.items()}, "rest": rest}


def assert_agree(servers, salt, stream, **fields):
    body = {"prompt": story(40), "temperature": 0, "max_tokens": 10, "cache_salt": salt}
    body |= {"return_token_ids": True, **fields}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    (status, answer), (expected_status, expected) = (answer_of(s, body) for s in servers)
    if "InternalServerError" in str(expected):
        return
    assert status == expected_status, body
    for compared in answer, expected:  # The first of several choices to run fills the cache.
        for part in compared, *compared.get("rest", ()):
            (part.get("usage") or {}).pop("prompt_tokens_details", None)
    assert_same({"body": body} | answer, {"body": body} | expected)


@pytest.mark.parametrize(
    ("token_id", "counts"),
    [(DECODES_END, {"ended_at_first_token": 1}), (PREFILLS_END, {"pulls": 1})],
)
def test_decodes_generation_config_rules_prefills_token(servers, salt, token_id, counts):
    with servers[0].counting(**counts):
        assert_agree(servers, salt, stream=True, allowed_token_ids=[token_id])


@pytest.mark.parametrize("seed", range(2))
def test_drawn_requests_get_plain_vllms_answer_even_if_they_migrate(servers, salt, seed):
    fleet, draw = servers[0], random.Random(seed)
    before = fleet.baseline()
    for number, first in enumerate([*VALUES] * 3):
        fields = {"prompt": story(draw.randint(2, 100), draw.randrange(50))}
        for name in *draw.sample(sorted(VALUES), draw.randint(0, 3)), first:
            fields |= draw.choice(VALUES[name])
        if "seed" not in fields and fields.get("temperature"):
            fields["top_k"] = 1  # So that there is one right answer.
        # With both, vLLM's own stream fails or not by when each choice's first output comes.
        stream = draw.random() < 0.75 and not {"echo", "n"} <= fields.keys()
        fleet.relay.cut_after(draw.randint(1, 4) if stream and number % 3 == 0 else None)
        assert_agree(servers, f"{salt}{number}", stream, **fields)
    fleet.relay.cut_after(None)
    risen = fleet.risen_since(before)
    assert risen["pulls"] > len(VALUES) and risen["continued"] and risen["replayed"], risen
    assert set(risen) <= {
        *("pulls", "pulled_blocks", "continued", "replayed"),
        *("prompt_logprobs", "ended_at_first_token", "cached_prompt"),
    }


def test_option_that_kvrelay_does_not_know_keeps_its_prompt_local(monkeypatch):
    params = SamplingParams(presence_penalty=1)
    assert not vllm_sampling.needs_whole_prompt(params)
    monkeypatch.setattr(vllm_sampling, "_SAFE_TO_PULL", {"temperature"})
    assert vllm_sampling.needs_whole_prompt(params)
    assert not vllm_sampling.needs_whole_prompt(SamplingParams())
