"""A handoff between Compose's services, in their images."""

import os
import shutil

import pytest

from harness.fleet import BLOCK_SIZE
from harness.models import blocks_for, story
from harness.processes import eventually
from tests.support.answers import text_of
from tests.support.compose import ComposeFleet

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root"),
]


def test_services_as_compose_renders_them_make_a_real_handoff(
    images, tmp_path, random_llama, _starting_plain_llama
):
    model = shutil.copytree(random_llama, tmp_path / "model")
    for path in model, *model.rglob("*"):
        path.chmod(0o755)  # For the images' user.
    flags = f"--dtype float32 --block-size {BLOCK_SIZE} --kv-cache-memory-bytes {64 << 20}"
    given = {"KVRELAY_MODEL": str(model), "KVRELAY_VLLM_FLAGS": flags}
    with ComposeFleet(tmp_path, images, [model], OMP_NUM_THREADS="1", **given) as fleet:
        fleet.start("registry", "gateway", "prefill", "decode")

        def workers():
            return {worker["role"]: worker for worker in fleet.status()["workers"]}

        eventually(lambda: len(workers()) == 2, 30)
        answer = fleet.complete(prompt=story(200), temperature=0, max_tokens=8)
        eventually(
            lambda: (workers()["decode"]["pulls"], workers()["prefill"]["pinned_blocks"]) == (1, 0)
        )
        found = workers()
    assert text_of(answer) == text_of(_starting_plain_llama.wait_until_ready().complete(story(200)))
    pull = found["decode"]["last_pull"]
    assert (pull["transport"], pull["blocks"]) == ("tcp", blocks_for(200))
    assert found["decode"]["fallbacks"] == {}
    assert found["prefill"]["data_endpoints"] == [f"{fleet.addresses['prefill']}:8400"]
