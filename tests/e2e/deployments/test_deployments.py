"""Workers that start from the flags of published prefill/decode deployments."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import models
from harness.fleet import Fleet, PlainServer
from harness.models import story
from harness.processes import eventually, free_port
from tests.doubles import slow_steps
from tests.support.answers import assert_same, joined, text_of
from tests.support.handoffs import assert_handed_off

pytestmark = pytest.mark.slow


def test_users_handoff_connector_is_replaced_and_its_tier_runs_beside_ours(
    start, random_llama, tmp_path
):
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    tier = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    tier |= {"kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "tier")}}
    both = nixl | {"kv_connector": "MultiConnector"}
    both |= {"kv_connector_extra_config": {"connectors": [tier, nixl]}}
    # With no prefix cache, only the tier can spare prefill any work.
    uncached = ["--no-enable-prefix-caching", "--kv-transfer-config", json.dumps(both)]
    workers = {"prefill": (["--tier-gib", 1], uncached), "decode": ([], uncached)}
    fleet, plain = start(random_llama, workers)
    cached = []
    for _ in range(2):
        with fleet.counting(pulls=1, pulled_blocks=5):
            answer = fleet.complete(story(150))
        assert text_of(answer) == text_of(plain.complete(story(150)))
        cached.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 128]
    log = fleet.processes["prefill"].log()
    assert log.count("kvrelay's connector replaces NixlConnector") == 1
    # Four layers, with keys and values of 128 numbers, in float32.
    assert fleet.workers()["prefill"]["tier_tokens"] == (1 << 30) // (4 * 2 * 128 * 4)


@pytest.mark.parametrize("form", ["external", "hybrid"])
def test_data_parallel_ranks_in_separate_servers_share_their_experts(tmp_path, form):
    model = models.save_random_qwen_moe(tmp_path / "model")
    size = {"external": 2, "hybrid": 3}[form]
    shared = ["--data-parallel-size", size, "--data-parallel-rpc-port", free_port()]
    shared += ["--enable-expert-parallel", "--data-parallel-address", "127.0.0.1"]
    shared += ["--worker-extension-cls", "tests.doubles.cpu_collectives.Loaded"]
    places = {
        "external": [["--data-parallel-rank", rank] for rank in range(2)],
        # As vLLM is told to balance them itself, from the first server.
        "hybrid": [
            ["--data-parallel-size-local", 1],
            ["--data-parallel-size-local", 2, "--data-parallel-start-rank", 1, "--headless"],
        ],
    }
    with (
        contextlib.closing(PlainServer(model, tmp_path)) as plain,
        contextlib.closing(Fleet(tmp_path)) as fleet,
    ):
        fleet.add_worker("prefill", model)
        for name, place in zip(["decode-a", "decode-b"], places[form], strict=True):
            fleet.add_worker(name, model, vllm_flags=[*shared, *place])
        fleet.wait_for("prefill", "decode-a", "decode-b")
        names = ["decode-a", "decode-b", "decode-b-dp1"][:size]
        eventually(lambda: set(fleet.workers()) == {"prefill", *names})
        for skip in range(size):
            assert_handed_off(fleet, plain.wait_until_ready(), story(70, skip), also_streamed=False)
        assert [fleet.workers()[name]["pulls"] for name in names] == [1] * size


def test_request_that_ascends_scheduler_wants_recomputed_is_answered_whole(start, random_llama):
    recomputing = ["--scheduler-cls", "tests.doubles.ascend_scheduler.Recomputing"]
    fleet, plain = start(random_llama, {"prefill": ([], []), "decode": ([], recomputing)})
    options = {"max_tokens": 40, "ignore_eos": True}
    with fleet.counting(pulls=3):
        answer = fleet.complete(story(70), cache_salt="whole", **options)
    assert text_of(answer) == text_of(plain.complete(story(70), **options))
    options |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "stream"}
    with fleet.counting(pulls=3, continued=1):
        chunks = fleet.complete(story(70), **options)
    assert_same(joined(chunks), joined(plain.complete(story(70), **options)))


def test_decode_worker_that_must_not_prefill_never_does(start, random_llama, salt):
    decode_only = ["--additional-config", '{"recompute_scheduler_enable": true}']
    workers = {"prefill": ([], []), "decode": ([], decode_only)}
    fleet, plain = start(random_llama, workers, meddled=True, always_hands_off=False)

    def ask(prompt, **options):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "cache_salt": salt}
        return fleet.http.post("/v1/completions", json=body | options)

    for prompt in story(5), story(70), story(75):  # Short, long, and nearly all cached.
        assert text_of(ask(prompt).json()) == text_of(plain.complete(prompt, max_tokens=4))
    with fleet.meddler.fault("cut"):
        refusals = [ask(story(70, 1)), ask(story(70, 2), prompt_logprobs=1)]
    assert [refusal.status_code for refusal in refusals] == [503, 400]
    assert all("recompute_scheduler_enable is on" in refusal.text for refusal in refusals)
    decode = eventually(lambda: (w := fleet.workers()["decode"])["fallbacks"] and w)
    assert (decode["pulls"], decode["work"]["tokens"]) == (3, decode["work"]["sequence_steps"])
    assert "must not compute a prompt" in decode["role_refusal"]


def test_c8_layers_keep_8_bits_and_compute_prompts_in_either_role(start, random_llama):
    c8 = ["--worker-extension-cls", "tests.doubles.ascend_c8.Loaded"]
    workers = {"prefill": ([], c8), "decode": (["--min-remote-tokens", 32], c8)}
    fleet, plain = start(random_llama, workers)
    assert_handed_off(fleet, plain, story(70))
    with fleet.counting(short_prompt=1):
        assert text_of(fleet.complete(story(20, 1))) == text_of(plain.complete(story(20, 1)))
    for name in workers:
        assert set(re.findall("C8 asks for a cache of (.*)", fleet.processes[name].log())) == {
            "torch.int8"
        }


@pytest.mark.quick
def test_losing_a_process_of_two_engines_loses_no_stream(tmp_path, random_llama, plain_llama):
    options = {"stream": True, "max_tokens": 60, "ignore_eos": True}
    with contextlib.closing(
        Fleet(tmp_path, **{slow_steps.VARIABLE: str(tmp_path / "slow")})
    ) as fleet:
        fleet.add_worker("prefill", random_llama)
        fleet.add_worker("decode-b", random_llama, vllm_flags=slow_steps.FLAGS)
        both = [*slow_steps.FLAGS, "--data-parallel-size", 2]
        fleet.add_worker("decode-a", random_llama, vllm_flags=both)
        fleet.wait_for("prefill", "decode-a", "decode-b")
        eventually(lambda: len(fleet.workers()) == 4)
        with ThreadPoolExecutor(24) as pool:
            with slow_steps.slowed(tmp_path / "slow"):
                answers = [pool.submit(fleet.complete, story(40, n), **options) for n in range(24)]
                eventually(lambda: fleet.counters()["pulls"] == 24, 60)
                fleet.processes["decode-a"].kill()
            answers = [joined(answer.result())["choices"] for answer in answers]
        eventually(lambda: fleet.workers()["decode-b"]["migrations"].get("continued", 0) > 8)
    expected = (plain_llama.complete(story(40, n), **options) for n in range(24))
    assert answers == [joined(chunks)["choices"] for chunks in expected]
