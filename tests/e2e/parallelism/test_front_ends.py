"""Data-parallel engines that each have a front end, as vLLM's flags for several servers ask."""

import signal

import httpx
import pytest

from harness import models
from harness.models import story
from harness.processes import eventually, free_port, is_running
from tests.support.handoffs import assert_handed_off

pytestmark = pytest.mark.slow

SHARED_EXPERTS = [
    *("--data-parallel-multi-port-external-lb", "--data-parallel-size-local", 2),
    *("--enable-expert-parallel", "--worker-extension-cls", "tests.doubles.cpu_collectives.Loaded"),
]


@pytest.mark.parametrize("has_experts", [False, True], ids=["dense", "shared experts"])
def test_each_engine_has_its_own_process_and_the_probe_covers_both(
    start, tmp_path, random_llama, has_experts
):
    model = models.save_random_qwen_moe(tmp_path / "model") if has_experts else random_llama
    port = free_port()
    flags = ["--data-parallel-size", 2, "--data-parallel-supervisor-port", port]
    flags += ["--data-parallel-rpc-port", free_port()]
    flags += SHARED_EXPERTS if has_experts else ["--api-server-count", 8]
    workers = {"prefill": ([], []), "decode": (["--peer-timeout-seconds", 3], flags)}
    fleet, plain = start(model, workers)

    def probe(path):
        return httpx.get(f"http://127.0.0.1:{port}{path}").status_code

    eventually(lambda: probe("/ready") == 200 and "decode-dp1" in fleet.workers(), 120)
    for skip in range(6):  # An engine that a heartbeat showed as busy misses its turn.
        assert_handed_off(fleet, plain, story(70, skip), also_streamed=False)
        engines = [fleet.workers()[name] for name in ("decode", "decode-dp1")]
        if all(engine["pulls"] for engine in engines):
            break
    assert all(engine["pulls"] for engine in engines)
    assert engines[0]["pid"] != engines[1]["pid"]

    worker = fleet.processes["decode"]
    descendants = worker.descendants()
    if has_experts:
        worker.signal(signal.SIGTERM)
        eventually(lambda: probe("/ready") == 503)
        assert probe("/health") == 200
    else:
        (second,) = (process for process in descendants if process.pid == engines[1]["pid"])
        second.suspend()
        try:
            eventually(lambda: probe("/health") == 503, 30)
        finally:
            second.kill()
    eventually(lambda: not any(map(is_running, descendants)), 60)
    assert ("front ends exited" in eventually(worker.log)) != has_experts
