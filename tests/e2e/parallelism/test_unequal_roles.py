"""Roles whose pipelines and ranks differ. Every answer is that of one plain server."""

import contextlib

import pytest

from harness import models
from harness.fleet import Fleet
from harness.models import story
from harness.processes import run_kvrelay
from tests.support.handoffs import assert_answer_depends_on_pulled_tokens, assert_handed_off

pytestmark = pytest.mark.slow

TRACED = ["--no-enforce-eager", "--compilation-config", '{"mode": 2, "backend": "eager"}']
TWO_STAGES = ["--pipeline-parallel-size", 2, *TRACED]
TWO_RANKS = ["--tensor-parallel-size", 2]


def swap_roles(fleet):
    for name, role in ("prefill", "decode"), ("decode", "prefill"):
        result = run_kvrelay("role", name, role, "--gateway", fleet.url)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "other", [TWO_RANKS, TWO_STAGES], ids=["two tensor ranks", "two even stages"]
)
def test_stages_of_one_and_three_layers_hand_off_both_ways(
    tmp_path, random_llama, plain_llama, salt, other
):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        chunks = ["--max-num-batched-tokens", 64, "--max-num-seqs", 4]
        uneven = {"VLLM_PP_LAYER_PARTITION": "1,3"}
        fleet.add_worker("prefill", random_llama, vllm_flags=[*TWO_STAGES, *chunks], **uneven)
        fleet.add_worker("decode", random_llama, vllm_flags=[*other, *chunks])
        fleet.wait_for("prefill", "decode")
        for turn in "there", "back":
            for num_tokens, blocks in (33, 1), (250, 7):
                prompt = story(num_tokens)
                assert_handed_off(fleet, plain_llama, prompt, blocks, cache_salt=salt + turn)
            if turn == "there":
                swap_roles(fleet)
        assert all(worker["pulled_ahead_blocks"] for worker in fleet.workers().values())


def test_mamba_state_moves_between_two_ranks_and_one(start, tmp_path):
    model = models.save_random_hybrid(tmp_path / "model")
    workers = {"prefill": ([], TWO_RANKS), "decode": ([], [])}
    fleet, plain = start(model, workers, ["--no-enable-prefix-caching"])
    for num_tokens in 20, 300:
        assert_handed_off(fleet, plain, story(num_tokens))
    swap_roles(fleet)
    for num_tokens in 21, 301:
        assert_handed_off(fleet, plain, story(num_tokens, skip=3))
    assert_answer_depends_on_pulled_tokens(plain, 300, at=280)


def test_linear_attention_state_moves_between_two_ranks_and_one(start, tmp_path):
    """It runs only in bfloat16, where two ranks round otherwise. So logprobs need only be close."""
    model = models.save_random_qwen_next(tmp_path / "model")
    workers = {"prefill": ([], TWO_RANKS), "decode": ([], [])}
    fleet, plain = start(model, workers, ["--dtype", "bfloat16", "--no-enable-prefix-caching"])

    def distance(server, prompt, expected):
        (choice,) = server.complete(prompt, max_tokens=2, logprobs=20)["choices"]
        first = choice["logprobs"]["top_logprobs"][0]
        best = sorted(expected, key=expected.get)[-3:]
        return max(abs(first.get(token, -99) - expected[token]) for token in best)

    for skip in range(4):
        prompt = story(100, skip)
        (choice,) = plain.complete(prompt, max_tokens=2, logprobs=20)["choices"]
        expected = choice["logprobs"]["top_logprobs"][0]
        with fleet.counting(pulls=1):
            pulled = distance(fleet, prompt, expected)
        assert pulled < 0.25 * distance(plain, story(99, 50) + prompt[-1:], expected)
        if skip == 1:
            swap_roles(fleet)
