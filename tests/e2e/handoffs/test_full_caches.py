"""Real workers whose caches are full, of what one another's requests hold."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fleet import BLOCK_SIZE, Fleet
from harness.models import story
from harness.processes import eventually
from kvrelay.cli.role import change_role
from kvrelay.cli.source import FleetSource
from tests.doubles import slow_steps
from tests.support.answers import joined

POOL_BLOCKS = 20
# vLLM keeps one more block as a placeholder.
FLAGS = ["--num-gpu-blocks-override", POOL_BLOCKS + 1, *slow_steps.FLAGS]
FLAGS += ["--max-num-batched-tokens", 64, "--max-num-seqs", 4]


@pytest.fixture(scope="module")
def small(tmp_path_factory, random_llama, _starting_plain_llama):
    folder = tmp_path_factory.mktemp("small")
    variables = {slow_steps.VARIABLE: str(folder / "slow"), "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with contextlib.closing(Fleet(folder, **variables)) as fleet:
        fleet.slowed = lambda: slow_steps.slowed(folder / "slow")
        for name in "prefill-1", "prefill-2", "decode":
            fleet.add_worker(name, random_llama, vllm_flags=FLAGS)
        fleet.wait_for("prefill-1", "prefill-2", "decode")
        yield fleet


def streamed(server, prompt, **options):
    return joined(server.complete(prompt, stream=True, ignore_eos=True, **options))["choices"][0]


@contextlib.contextmanager
def roles_swapped(fleet):
    source = FleetSource(fleet.url, 0, None, None, None, None)
    for name, role in ("prefill-1", "decode"), ("decode", "prefill"):
        change_role(source, name, role)
    yield
    for name, role in ("decode", "decode"), ("prefill-1", "prefill"):
        change_role(source, name, role)


def assert_never_starved(fleet):
    assert [worker["starvations"] for worker in fleet.workers().values()] == [0, 0, 0]


def test_two_streamed_prompts_of_whole_blocks_that_fill_the_pool_both_end(small, plain_llama, salt):
    prompts = [story(POOL_BLOCKS // 2 * BLOCK_SIZE, skip) for skip in (0, 1)]
    with small.counting(pulls=2), ThreadPoolExecutor() as pool, small.slowed():
        answers = list(pool.map(lambda prompt: streamed(small, prompt, cache_salt=salt), prompts))
    assert answers == [streamed(plain_llama, prompt) for prompt in prompts]
    assert small.workers()["decode"]["pulled_ahead_blocks"]
    assert_never_starved(small)


def test_stored_response_is_found_after_its_worker_has_changed_role(small):
    ask = {"model": "model", "input": "Name a river.", "max_output_tokens": 16}
    stored = small.openai.responses.create(**ask)
    with roles_swapped(small):
        assert small.openai.responses.retrieve(stored.id).output_text == stored.output_text
        following = small.openai.responses.create(**ask, previous_response_id=stored.id)
    assert following.usage.input_tokens > stored.usage.input_tokens


@pytest.mark.slow
def test_swap_of_roles_on_full_caches_ends_every_request(tmp_path, random_llama, plain_llama):
    """The long stream is too long to lend, and too long for what the short one's pin leaves."""
    long = {"prompt": story(13 * BLOCK_SIZE), "max_tokens": 90}
    short = {"prompt": story(8 * BLOCK_SIZE, 1), "max_tokens": 8}
    slow_file = tmp_path / "slow"
    with contextlib.closing(Fleet(tmp_path, **{slow_steps.VARIABLE: str(slow_file)})) as fleet:
        for name in "prefill-1", "decode":
            fleet.add_worker(name, random_llama, ["--max-pinned-fraction", 0.5], FLAGS)
        fleet.wait_for("prefill-1", "decode")
        with ThreadPoolExecutor() as pool, slow_steps.slowed(slow_file):
            answers = [pool.submit(streamed, fleet, **long)]
            eventually(lambda: fleet.workers()["decode"]["pulls"], 30)
            answers.append(pool.submit(streamed, fleet, **short))
            eventually(lambda: fleet.workers()["prefill-1"]["pinned_blocks"] == 8, 30)
            with roles_swapped(fleet):
                answers = [answer.result(120) for answer in answers]
        assert answers == [streamed(plain_llama, **asked) for asked in (long, short)]
        fleet.risen_since(fleet.baseline())
        for worker in fleet.workers().values():
            assert (worker["starvations"], worker["fallbacks"]) == (0, {})
