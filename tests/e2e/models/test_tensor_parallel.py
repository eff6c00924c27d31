"""Two ranks on each side, with a small random model. The tests run in order, on one fleet."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fleet import Fleet
from harness.models import blocks_for, story
from harness.processes import eventually, for_each, is_running
from tests.support.answers import assert_same, text_of

pytestmark = pytest.mark.slow

TWO_RANKS = ["--tensor-parallel-size", 2]
# 4 layers of 4 heads, each with 32 floats of K and of V for each of 32 tokens.
BLOCK_BYTES = 4 * 4 * 64 * 4 * 32


@pytest.fixture(scope="module")
def servers(tmp_path_factory, random_llama, _starting_plain_llama):
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("two-ranks"))) as fleet:
        fleet.add_worker("prefill", random_llama, vllm_flags=TWO_RANKS)
        # Barely more than one request of the greatest length needs.
        small_pool = ["--num-gpu-blocks-override", 18]
        fleet.add_worker("decode", random_llama, vllm_flags=[*TWO_RANKS, *small_pool])
        fleet.wait_for("prefill", "decode")
        yield fleet, _starting_plain_llama.wait_until_ready()


@pytest.mark.parametrize("num_tokens", [10, 33, 150])
def test_each_rank_pulls_its_own_heads(servers, salt, num_tokens):
    fleet, plain = servers
    with fleet.counting(pulls=1, pulled_blocks=blocks_for(num_tokens)):
        answer = fleet.complete(story(num_tokens), cache_salt=salt, max_tokens=16)
    assert_same(answer, plain.complete(story(num_tokens), cache_salt=salt, max_tokens=16))
    workers = fleet.workers()
    assert workers["decode"]["last_pull"]["bytes"] == blocks_for(num_tokens) * BLOCK_BYTES
    assert len(workers["prefill"]["data_endpoints"]) == 2


def test_random_models_answer_depends_on_its_first_block(servers):
    _, plain = servers
    changed = story(32, skip=5) + story(150)[32:]
    assert text_of(plain.complete(changed)) != text_of(plain.complete(story(150)))


def test_requests_that_overflow_decodes_pool_all_finish(servers, salt):
    fleet, plain = servers
    options = {"cache_salt": salt, "max_tokens": 100, "ignore_eos": True}
    prompts, before = [story(200, skip) for skip in range(4)], fleet.baseline()
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompt: fleet.complete(prompt, **options), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, plain.complete(prompt, **options))
    risen = fleet.risen_since(before)
    assert (risen["pulls"], set(risen)) == (4, {"pulls", "pulled_blocks", "preempted"})


def test_killed_worker_takes_its_engine_and_ranks_with_it(servers, salt):
    fleet, plain = servers
    descendants = fleet.processes["prefill"].descendants()
    titles = for_each(descendants, lambda process: " ".join(process.cmdline()))
    assert sum(title.startswith("VLLM::") for title in titles) == 3, titles
    fleet.processes["prefill"].signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, descendants)), 60)
    eventually(lambda: list(fleet.workers()) == ["decode"], 30)
    with fleet.counting(no_prefill_worker=1):
        answer = fleet.complete(story(40), cache_salt=salt)
    assert_same(answer, plain.complete(story(40), cache_salt=salt))
