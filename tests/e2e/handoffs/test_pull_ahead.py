"""Prompts that take several steps, whose chunks decode pulls while prefill computes the next."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import models
from harness.fleet import Fleet, abandoned_request
from harness.models import story
from harness.processes import eventually
from tests.support.answers import assert_same, joined, text_of
from tests.support.handoffs import assert_answer_depends_on_pulled_tokens, assert_handed_off
from tests.support.ranks import DOUBLES_ENVIRONMENT

pytestmark = pytest.mark.slow

# A chunk is a block and a half.
CHUNKS = ["--max-num-batched-tokens", 48, "--max-num-seqs", 4]
SLOW_CHUNKS = [*CHUNKS, "--scheduler-cls", "tests.doubles.preempting.Scheduler"]
TWO_STAGES = ["--pipeline-parallel-size", 2, "--no-enforce-eager"]
TWO_STAGES += ["--compilation-config", '{"mode": 2, "backend": "eager"}']


@pytest.fixture(scope="module")
def chunked(tmp_path_factory, random_llama, _starting_plain_llama):
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("chunked"))) as fleet:
        fleet.meddler = fleet.add_meddled_prefill_worker(
            "prefill", random_llama, vllm_flags=SLOW_CHUNKS
        )
        fleet.add_worker("decode", random_llama)
        fleet.wait_for("prefill", "decode")
        yield fleet


def pulled_ahead(fleet):
    return sum(worker["pulled_ahead_blocks"] for worker in fleet.workers().values())


def decode_holds_blocks(fleet):
    worker = fleet.workers()["decode"]
    return worker["free_blocks"] < worker["total_blocks"]


@pytest.mark.parametrize("num_tokens", [383, 384, 385])
@pytest.mark.quick
def test_most_blocks_move_before_prefill_ends(chunked, plain_llama, salt, num_tokens):
    """With prefill's token, the prompt ends before a block's end, at it, or after it."""
    before = pulled_ahead(chunked)
    assert_handed_off(chunked, plain_llama, story(num_tokens), 12, cache_salt=salt)
    # Of each of its two pulls, no block of the last chunk can have come ahead.
    assert 2 * 6 <= pulled_ahead(chunked) - before <= 2 * ((num_tokens - 1) // 48 * 48 // 32)
    assert_answer_depends_on_pulled_tokens(plain_llama, num_tokens, at=40)


def test_prompt_of_one_chunk_is_pulled_as_usual(chunked, plain_llama, salt):
    before = pulled_ahead(chunked)
    assert_handed_off(chunked, plain_llama, story(48), 2, cache_salt=salt)
    assert pulled_ahead(chunked) == before


@pytest.mark.parametrize(
    "options",
    [
        {"stream": True, "stream_options": {"include_usage": True}},
        {"stream": True, "max_tokens": 2},
        {"stream": True, "n": 2, "temperature": 1.0, "seed": 1},
        {"logprobs": 2},
    ],
    ids=json.dumps,
)
def test_answer_is_a_plain_servers(chunked, plain_llama, salt, options):
    with chunked.counting(pulls=1):
        answer = chunked.complete(story(200), cache_salt=salt, **options)
    expected = plain_llama.complete(story(200), cache_salt=salt, **options)
    assert_same(*(map(joined, (answer, expected)) if "stream" in options else (answer, expected)))


def test_next_turn_finds_prefills_token_in_the_prefix_cache(chunked, plain_llama, salt):
    """That token fills a block, whose hash must cover it."""
    options = {"cache_salt": salt, "max_tokens": 40, "return_token_ids": True}
    with chunked.counting(pulls=1):
        chunks = chunked.complete(story(191), stream=True, **options)
    prompt = story(191) + [token for c in chunks for token in c["choices"][0]["token_ids"]]
    with chunked.counting(pulls=1, pulled_blocks=1):
        answer = chunked.complete(prompt, cache_salt=salt)
    assert text_of(answer) == text_of(plain_llama.complete(prompt))


def test_answer_that_ends_at_prefills_token_leaves_nothing_running(chunked, plain_llama, salt):
    first = plain_llama.complete(story(200), return_token_ids=True)["choices"][0]["token_ids"][0]
    options = {"stream": True, "max_tokens": 300, "stop_token_ids": [first], "cache_salt": salt}
    before = chunked.baseline()
    answer = joined(chunked.complete(story(200), **options))
    assert_same(answer, joined(plain_llama.complete(story(200), **options)))
    risen = chunked.risen_since(before, {"ended_at_first_token": 1})
    assert set(risen) <= {"ended_at_first_token", "pulls", "pulled_blocks"}


@pytest.mark.parametrize("stream", [False, True])
def test_preemption_voids_what_was_pulled_ahead(chunked, plain_llama, salt, stream):
    before, options = pulled_ahead(chunked), {"stream": stream, "cache_salt": f"preempt-{salt}"}
    with chunked.counting(pulls=1, pulled_blocks=13):
        answer = chunked.complete(story(400), **options)
    assert pulled_ahead(chunked) == before
    assert text_of(joined(answer) if stream else answer) == text_of(
        plain_llama.complete(story(400))
    )


@pytest.mark.parametrize(
    ("fault", "reason"), [("cut", "pull_failed"), ("damage", "checksum_mismatch")]
)
def test_fault_in_an_early_chunk_is_counted(chunked, plain_llama, salt, fault, reason):
    with chunked.counting(**{reason: 1}), chunked.meddler.fault(fault):
        answer = joined(chunked.complete(story(400), cache_salt=salt, stream=True))
    assert text_of(answer) == text_of(plain_llama.complete(story(400)))


def test_client_that_leaves_during_prefill_frees_both_workers(chunked, salt):
    body = {"prompt": story(500), "cache_salt": salt, "stream": True}
    with chunked.counting(), chunked.meddler.fault("hold"), abandoned_request(chunked, body):
        assert chunked.meddler.holding.wait(60)


def test_prefill_worker_that_dies_midway_counts_once(start, random_llama, salt):
    slowest = [*SLOW_CHUNKS, "--max-num-batched-tokens", 8]
    fleet, plain = start(random_llama, {"prefill": ([], slowest), "decode": ([], [])})
    with fleet.counting(prefill_unreachable=1), ThreadPoolExecutor() as pool:
        answer = pool.submit(fleet.complete, story(500), cache_salt=salt, stream=True)
        eventually(lambda: decode_holds_blocks(fleet))
        fleet.processes["prefill"].kill()
        assert text_of(joined(answer.result())) == text_of(plain.complete(story(500)))
        eventually(lambda: "prefill" not in fleet.workers(), 30)


@pytest.mark.parametrize(
    ("save", "both", "prefill", "decode"),
    [
        (None, [], ["--tensor-parallel-size", 2], []),
        (None, [], [], ["--tensor-parallel-size", 2]),
        (None, [], ["--block-size", 96], ["--block-size", 64]),
        (None, [], TWO_STAGES, TWO_STAGES),
        (None, ["--no-enable-prefix-caching"], [], []),
        (models.save_random_gemma, [], [], []),
        (models.save_random_hybrid, ["--no-enable-prefix-caching"], [], []),
    ],
    ids=["2 to 1 ranks", "1 to 2", "block sizes", "stages", "no prefix cache", "windows", "Mamba"],
)
def test_other_shapes(start, tmp_path, random_llama, salt, save, both, prefill, decode):
    workers = {"prefill": ([], [*SLOW_CHUNKS, *prefill]), "decode": ([], decode)}
    fleet, plain = start(save(tmp_path / "model") if save else random_llama, workers, both)
    assert_handed_off(fleet, plain, story(400), cache_salt=salt)
    assert pulled_ahead(fleet) > 0


@pytest.mark.parametrize("transport", ["nixl", "datadist"])
def test_other_transports(tmp_path, random_llama, plain_llama, salt, transport):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for name, device, flags in ("prefill", "1", SLOW_CHUNKS), ("decode", "3", []):
            double = DOUBLES_ENVIRONMENT | {"ASCEND_RT_VISIBLE_DEVICES": device}
            variables = double if transport == "datadist" else {}
            fleet.add_worker(name, random_llama, ["--transport", transport], flags, **variables)
        fleet.wait_for("prefill", "decode")
        assert_handed_off(fleet, plain_llama, story(400), cache_salt=salt)
        assert pulled_ahead(fleet) > 0
        assert fleet.workers()["decode"]["last_pull"]["transport"] == transport
