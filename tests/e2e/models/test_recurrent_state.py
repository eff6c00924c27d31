"""Linear-attention hybrids, which run only in bfloat16, where rounding hides a wrong state.

So every engine prefills in steps of one size, and a prompt ends one token after a step. The plain
server then does the very sums that prefill and decode do, and logprobs must agree to the last bit.
"""

import pytest

from harness import models
from harness.models import story
from tests.support import drafters
from tests.support.answers import comparable

pytestmark = pytest.mark.slow

STEP = 32
FLAGS = ["--dtype", "bfloat16", "--max-num-batched-tokens", STEP, "--max-num-seqs", 4]


def assert_same_state(fleet, plain, steps, skip=0):
    prompt = story(steps * STEP + 1, skip)
    with fleet.counting(pulls=1):
        answer = fleet.complete(prompt, logprobs=2)
    assert comparable(answer["choices"]) == comparable(
        plain.complete(prompt, logprobs=2)["choices"]
    )
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "prefill_flags", [[], ["--no-enable-prefix-caching"]], ids=["both", "decode"]
)
def test_with_prefix_caching(start, tmp_path, prefill_flags):
    model = models.save_random_qwen_next(tmp_path / "model")
    fleet, plain = start(model, {"prefill": ([], prefill_flags), "decode": ([], [])}, FLAGS)
    for steps in 1, 4, 5, 6:
        assert assert_same_state(fleet, plain, steps, skip=steps) == 0
    # The next turn of each, from whatever checkpoints the first left in the caches.
    cached = [assert_same_state(fleet, plain, steps + 5, skip=steps) for steps in (4, 5, 6)]
    assert any(cached)


def start_with_mtp(start, folder, **settings):
    model, config = drafters.save_qwen_next_with_mtp(folder)
    workers = {"prefill": ([], drafters.flags(config, 1)), "decode": ([], [])}
    # With both MTP and prefix caching, vLLM needs a Triton kernel that a CPU cannot run.
    flags = [*FLAGS, "--no-enable-prefix-caching", *drafters.flags(config | settings, 2)]
    flags += ["--worker-extension-cls", "tests.doubles.cpu_linear_attention.Loaded"]
    return start(model, workers, flags)


def test_with_mtp_of_another_depth_on_prefill(start, tmp_path):
    # With a schedule of depths, vLLM computes a pulled prompt's last token as it does any other's.
    schedule = {"num_speculative_tokens_per_batch_size": [[1, 4, 2]]}
    fleet, plain = start_with_mtp(start, tmp_path, **schedule)
    for steps in 1, 5, 9:
        assert_same_state(fleet, plain, steps, skip=steps)


def test_with_mtp_when_decode_pads_its_first_step(start, tmp_path):
    """That is vLLM's default. It takes another kernel, which may round the other way."""
    fleet, plain = start_with_mtp(start, tmp_path)
    for steps in 1, 5, 9:
        prompt = story(steps * STEP + 1, steps)
        with fleet.counting(pulls=1):
            (ours,) = fleet.complete(prompt, logprobs=0)["choices"]
        (theirs,) = plain.complete(prompt, logprobs=0)["choices"]
        assert ours["text"] == theirs["text"]
        expected = pytest.approx(theirs["logprobs"]["token_logprobs"], abs=0.1)
        assert ours["logprobs"]["token_logprobs"] == expected
