"""Workers that start from the flags of published prefill/decode deployments."""

import contextlib
import json

import pytest

from tests.support import models
from tests.support.answers import assert_same, joined, text_of
from tests.support.fleet import Fleet, PlainServer
from tests.support.handoffs import assert_handed_off
from tests.support.models import story
from tests.support.processes import eventually, free_port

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
