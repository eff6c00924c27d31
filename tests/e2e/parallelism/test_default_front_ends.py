"""Data-parallel engines, with no flag about their front ends."""

import pytest

from harness import models
from harness.models import story
from harness.processes import eventually
from kvrelay_worker.vllm_frontend import launch
from tests.support.handoffs import assert_handed_off


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 1),
        ("-dp 8", 8),
        ("-dp 16 -dpl 8", 8),
        ("-dp 8 --data-parallel-rank 3", 1),
        ("-dp 8 --api-server-count 1", 1),
    ],
)
def test_each_local_engine_gets_a_front_end_unless_one_is_asked_for(monkeypatch, flags, count):
    monkeypatch.setattr("os.environ", {})
    assert launch.parse_flags("model", flags.split()).api_server_count == count


@pytest.mark.slow
def test_two_workers_with_shared_experts_fit_on_one_machine(start, tmp_path):
    flags = ["--data-parallel-size", 2, "--enable-expert-parallel"]
    flags += ["--worker-extension-cls", "tests.doubles.cpu_collectives.Loaded"]
    model = models.save_random_qwen_moe(tmp_path / "model")
    fleet, plain = start(model, {"prefill": ([], flags), "decode": ([], flags)})
    eventually(lambda: len(fleet.workers()) == 4, 120)
    assert len({worker["pid"] for worker in fleet.workers().values()}) == 4
    for skip in range(2):
        assert_handed_off(fleet, plain, story(70, skip), also_streamed=False)
