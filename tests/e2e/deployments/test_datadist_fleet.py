"""Real vLLM engines whose blocks move over the datadist transport, on a double of llm_datadist."""

import contextlib
import json

import pytest

from harness.fleet import Fleet, PlainServer
from harness.models import MLA_FLAGS, save_random_deepseek, story
from harness.processes import run_kvrelay
from tests.support.answers import assert_same, text_of
from tests.support.ranks import DOUBLES_ENVIRONMENT

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def datadist_fleet(folder, model, num_blocks):
    """The layers lie end to end, so `num_blocks` must make each a multiple of 2 MiB."""
    with contextlib.closing(Fleet(folder)) as fleet:
        for name, device, pool in ("prefill", "1", num_blocks), ("decode", "3", 2 * num_blocks):
            flags = ["--worker-extension-cls", "aligned_cache.Extension"]
            flags += ["--num-gpu-blocks-override", pool, *MLA_FLAGS]
            variables = DOUBLES_ENVIRONMENT | {"ASCEND_RT_VISIBLE_DEVICES": device}
            fleet.add_worker(name, model, ["--transport", "datadist"], flags, **variables)
        fleet.wait_for("prefill", "decode")
        yield fleet


@pytest.fixture(scope="module")
def dense(tmp_path_factory, random_llama, _starting_plain_llama):
    with datadist_fleet(tmp_path_factory.mktemp("datadist"), random_llama, 64) as fleet:
        yield fleet


@pytest.mark.quick
def test_dense_model(dense, plain_llama, salt):
    with dense.counting(pulls=3, pulled_blocks=3 + 1 + 3):
        for prompts in [story(70), story(10, 1)], [story(150)]:
            answer = dense.complete(prompts, cache_salt=salt, max_tokens=16)
            assert_same(answer, plain_llama.complete(prompts, cache_salt=salt, max_tokens=16))
    assert dense.workers()["decode"]["last_pull"]["transport"] == "datadist"


def test_rank_table_is_written_from_the_registry(dense, tmp_path):
    run_kvrelay("ranktable", "--registry", dense.registry, "--output", tmp_path / "table.json")
    entry = {"server_id": "127.0.0.1", "device_id": "5", "device_ip": "192.0.2.5"}
    assert json.loads((tmp_path / "table.json").read_text()) == {
        "version": "1.2",
        "server_count": "1",
        "prefill_device_list": [entry | {"cluster_id": "1"}],
        "decode_device_list": [
            entry | {"device_id": "7", "device_ip": "192.0.2.7", "cluster_id": "2"}
        ],
        "status": "completed",
    }


def test_mla_model(tmp_path):
    model = save_random_deepseek(tmp_path / "deepseek")
    with (
        contextlib.closing(PlainServer(model, tmp_path, MLA_FLAGS)) as plain,
        datadist_fleet(tmp_path, model, 512) as fleet,
    ):
        # MLA on a CPU has blocks of 16.
        with fleet.counting(pulls=1, pulled_blocks=5):
            answer = fleet.complete(story(70), max_tokens=16)
        assert_same(answer, plain.wait_until_ready().complete(story(70), max_tokens=16))
        other_first_block = story(16, skip=5) + story(70)[16:]
        assert text_of(answer) != text_of(plain.complete(other_first_block, max_tokens=16))


@pytest.mark.parametrize(
    ("sizes", "devices", "transport"),
    [((2, 1), "13", "datadist"), ((1, 2), "13", "datadist"), ((1, 1), "11", "tcp")],
    ids=["prefill larger", "prefill smaller", "one NPU"],
)
def test_caches_that_the_library_cannot_register(
    tmp_path, random_llama, plain_llama, salt, sizes, devices, transport
):
    """Nothing aligns these, so every read is staged."""
    flags = ["--transport", "datadist,tcp", "--verify", "full"]
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for name, size, device in zip(("prefill", "decode"), sizes, devices, strict=True):
            variables = DOUBLES_ENVIRONMENT | {"ASCEND_RT_VISIBLE_DEVICES": device}
            fleet.add_worker(
                name, random_llama, flags, ["--tensor-parallel-size", size], **variables
            )
        fleet.wait_for("prefill", "decode")
        with fleet.counting(pulls=1, pulled_blocks=3):
            answer = fleet.complete(story(70), cache_salt=salt, max_tokens=16)
        assert_same(answer, plain_llama.complete(story(70), cache_salt=salt, max_tokens=16))
        assert fleet.workers()["decode"]["last_pull"]["transport"] == transport
