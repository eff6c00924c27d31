"""Loans and moves with other models, other settings and full caches. Each starts its own fleet."""

import contextlib
import json

import pytest

from harness import models
from harness.fleet import PlainServer
from harness.models import story
from harness.processes import eventually
from tests.doubles import async_cpu
from tests.e2e.handoffs.test_loans_and_moves import STREAM, turn_one
from tests.support.answers import assert_same, joined, text_of
from tests.support.moving import LoanRefused, MovingFleet, assert_moves

pytestmark = pytest.mark.slow

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
NGRAM |= {"prompt_lookup_min": 1}
NO_CACHE = ["--no-enable-prefix-caching"]


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(model, flags=(), **options):
            plain = stack.enter_context(contextlib.closing(PlainServer(model, tmp_path, flags)))
            fleet = MovingFleet(tmp_path, model, flags, **options)
            stack.callback(fleet.close)
            return fleet.wait_until_ready(), plain.wait_until_ready()

        yield start


def assert_borrows(fleet, plain, salt):
    prompt, borrowed = turn_one(fleet, salt), fleet.total("borrowed_blocks")
    with fleet.counting(pulls=1):
        answer = fleet.complete(prompt, cache_salt=salt, logprobs=1)
    assert_same(answer["choices"], plain.complete(prompt, logprobs=1)["choices"])
    eventually(lambda: fleet.total("borrowed_blocks") > borrowed)
    assert not fleet.failed_loans()


@pytest.mark.parametrize("kind", ["asynchronous", "two ranks", "speculation", "windows"])
def test_loans_and_moves(start, tmp_path, random_llama, salt, kind):
    options = {
        "asynchronous": {"PYTHONPATH": str(async_cpu.install(tmp_path / "plugin"))},
        "two ranks": {"decode_flags": ["--tensor-parallel-size", 2]},
        "speculation": {"decode_flags": ["--speculative-config", json.dumps(NGRAM)]},
        "windows": {"flags": ["--prefix-cache-retention-interval", 32]},
    }
    model = models.save_random_gemma(tmp_path / "model") if kind == "windows" else random_llama
    fleet, plain = start(model, **options[kind])
    assert_borrows(fleet, plain, salt)
    assert_moves(fleet, plain, salt)


def test_windows_move_though_vllm_caches_them_only_at_a_prompts_end(start, tmp_path, salt):
    assert_moves(*start(models.save_random_gemma(tmp_path / "model")), salt, {"not_cached"})


def test_recurrent_state_moves(start, tmp_path, salt):
    model = models.save_random_hybrid(tmp_path / "model")
    assert_moves(*start(model, NO_CACHE, lends=False), salt)


def test_without_prefix_caching_a_move_is_one_pull_and_a_failed_one_is_computed_again(
    start, random_llama, salt
):
    fleet, plain = start(random_llama, NO_CACHE, lends=False)
    assert_moves(fleet, plain, salt)
    before = fleet.baseline()
    (chunks,) = fleet.moved(lambda: fleet.complete(story(200), **STREAM), fault="damage")
    assert_same(joined(chunks), joined(plain.complete(story(200), **STREAM)))
    assert "moved" not in fleet.risen_since(before, {"continued": 1, "checksum_mismatch": 1})


def test_loan_never_crosses_adapters(start, tmp_path, random_llama, salt):
    paths = [models.save_random_adapter(tmp_path / f"lora{seed}", seed) for seed in range(2)]
    flags = ["--enable-lora", "--dtype", "bfloat16", "--lora-modules"]
    fleet, _ = start(random_llama, [*flags, f"a={paths[0]}", f"b={paths[1]}"])
    fleet.ask_worker("decode-1", story(100), model="a")
    for name in "model", "b", "a":
        answer = fleet.ask_worker("decode-2", story(100), "decode-1", model=name)
        assert cached_tokens(answer) == (96 if name == "a" else 0)
    eventually(lambda: fleet.failed_loans() == {"not_cached": 2})


def cached_tokens(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_small_cache_serves_its_own_requests_first_and_evicts_spare_copies_first(
    start, random_llama
):
    fleet, plain = start(random_llama, decode_flags=["--num-gpu-blocks-override", 20])

    def fill(num_tokens, salt):
        return fleet.ask_worker("decode-1", story(num_tokens), cache_salt=salt, max_tokens=1)

    fill(300, "lent")
    with fleet.loan("decode-1", story(300), cache_salt="lent") as loan:
        assert loan.num_tokens == 9 * 32
        with pytest.raises(LoanRefused, match="its own prompts need the room"):
            fleet.loan("decode-1", story(300), cache_salt="lent").__enter__()
        assert text_of(fill(480, "own")) == text_of(plain.complete(story(480), max_tokens=1))

    def lend(salt):
        fill(161, salt)
        fleet.ask_worker("decode-2", story(161), "decode-1", cache_salt=salt)

    def hand_off(salt):  # The prefill worker's cache has never been full, so it keeps its copy.
        with fleet.only_decoder("decode-1"):
            fleet.complete(story(161), cache_salt=salt, max_tokens=2)

    for number, copy in enumerate([lend, hand_off]):
        fill(480, f"junk{number}")
        fill(161, f"older{number}")
        copy(f"spare{number}")
        eventually(lambda: fleet.workers()["decode-1"]["pinned_blocks"] == 0)
        fill(400, f"new{number}")
        assert cached_tokens(fill(161, f"older{number}")) == 160, copy
