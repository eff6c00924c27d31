"""Settings that the shared fleet does not have, and a pool of seven blocks."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.fleet import BLOCK_SIZE, Fleet
from harness.models import story
from harness.processes import eventually
from tests.support.answers import assert_same, text_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def strict(tmp_path_factory, random_llama, _starting_plain_llama):
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("strict"))) as fleet:
        # vLLM keeps one block as a placeholder.
        length = ["--max-model-len", 7 * BLOCK_SIZE]
        fleet.meddler = fleet.add_meddled_prefill_worker(
            "prefill",
            random_llama,
            ["--max-pinned-fraction", 0.5],
            vllm_flags=["--max-model-len", 200, "--num-gpu-blocks-override", 21],
        )
        flags = ["--verify", "off", "--on-handoff-failure", "fail", "--max-requests", 3]
        fleet.add_worker("decode", random_llama, flags, [*length, "--num-gpu-blocks-override", 8])
        fleet.wait_for("prefill", "decode")
        yield fleet


def test_tcp_finds_a_damaged_bit_even_with_verify_off(strict, salt):
    with (
        strict.counting(checksum_mismatch=1),
        strict.meddler.fault("damage"),
        pytest.raises(openai.APIError, match="checksum_mismatch"),
    ):
        strict.complete(story(60), cache_salt=salt)


@pytest.mark.parametrize("stream", [False, True])
def test_policy_fail_gives_an_error_that_names_the_reason(strict, salt, stream):
    with (
        strict.counting(pull_failed=1),
        strict.meddler.fault("cut"),
        pytest.raises(openai.APIError, match=r"handoff failed \(pull_failed\)") as raised,
    ):
        strict.complete(story(60), cache_salt=salt, stream=stream)
    assert raised.value.body["code"] == 503
    assert stream or raised.value.response.headers["retry-after"] == "1"


def test_prompt_that_only_prefill_refuses_is_never_decoded_from_part_of_its_kv(strict, salt):
    with (
        strict.counting(prefill_refused=1),
        pytest.raises(openai.APIError, match="prefill_refused"),
    ):
        strict.complete(story(210), cache_salt=salt)


def test_policy_fail_leaves_client_errors_and_local_prefills_alone(strict):
    with strict.counting(short_prompt=1):
        strict.complete(story(1))
        assert strict.http.post("/v1/completions", json={"prompt": [1, 10**6]}).status_code == 400


def test_pulls_that_would_fill_the_pool_between_them_both_finish(strict, plain_llama, salt):
    """They take four and three blocks, and each needs one more for its last token."""
    prompts = [story(4 * BLOCK_SIZE + 1), story(3 * BLOCK_SIZE + 1, 1)]
    with strict.counting(pulls=2):
        answer = strict.complete(prompts, cache_salt=salt)
    assert_same(answer["choices"], plain_llama.complete(prompts)["choices"])


def test_prompts_wait_at_the_pin_cap_and_requests_stop_at_theirs(strict, plain_llama, salt):
    def ask(skip, num_tokens=150):
        return strict.complete(story(num_tokens, skip), cache_salt=salt)

    def pinned():
        return strict.workers()["prefill"]["pinned_blocks"]

    with strict.counting(pulls=3), ThreadPoolExecutor() as pool:
        with strict.meddler.fault("hold"):
            held = [pool.submit(ask, skip) for skip in range(3)]
            eventually(lambda: strict.workers()["decode"]["running_requests"] == 3)
            eventually(
                lambda: (pinned(), strict.workers()["prefill"]["queued_tokens"]) == (10, 150)
            )
            with pytest.raises(openai.RateLimitError):
                ask(4)
        for skip, answer in enumerate(held):
            assert text_of(answer.result()) == text_of(plain_llama.complete(story(150, skip)))


def test_batch_over_max_requests_is_refused_before_any_prefill(strict, salt):
    with strict.counting(), pytest.raises(openai.BadRequestError, match="--max-requests"):
        strict.complete([story(9, skip) for skip in range(4)], cache_salt=salt)


def test_burst_of_long_prompts_wastes_no_prefill(tmp_path, random_llama, salt):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        # Prefill may pin three prompts, and decode runs eight at a time, so pins pile up.
        fleet.add_worker("prefill", random_llama, vllm_flags=["--num-gpu-blocks-override", 51])
        fleet.add_worker("decode", random_llama, ["--max-requests", 64], ["--max-num-seqs", 8])
        fleet.wait_for("prefill", "decode")

        def ask(number):
            body = {"prompt": story(400), "max_tokens": 30, "cache_salt": f"{salt}{number}"}
            return fleet.http.post("/v1/completions", json=body).status_code

        before = fleet.baseline()
        with ThreadPoolExecutor(200) as pool:
            statuses = Counter(pool.map(ask, range(200)))
        risen = fleet.risen_since(before)
    assert set(statuses) == {200, 429}
    assert risen == {"pulls": statuses[200], "pulled_blocks": 13 * statuses[200]}
