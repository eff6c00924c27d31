"""The newest vLLM's official package, unpatched, with the model runner that GPUs use.

It has no CPU kernels, so it borrows the installed build's, and Triton interprets its own.
"""

import contextlib
import os
import shutil
from pathlib import Path

import vllm

from harness.fleet import Fleet
from harness.models import story
from tests.doubles import async_cpu
from tests.support.handoffs import assert_handed_off
from tests.support.tools import ROOT

NEWEST = ROOT / ".venv/vllm-0.36"


def newest_with_cpu_kernels(folder):
    """A copy, since in NEWEST itself the kernels crash other tests on a CPU without AVX-512."""
    shutil.copytree(NEWEST, folder, copy_function=os.symlink)
    for kernels in Path(vllm.__file__).parent.glob("_C*.so"):
        (folder / "vllm" / kernels.name).symlink_to(kernels)
    return folder


def test_handoff_with_asynchronous_scheduling(tmp_path, random_llama, plain_llama, salt):
    newest = newest_with_cpu_kernels(tmp_path / "newest")
    path = os.pathsep.join(map(str, [newest, async_cpu.install(tmp_path / "plugin")]))
    on_a_cpu = {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    on_a_cpu |= {"VLLM_LOGGING_LEVEL": "DEBUG"}
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        chunks = ["--max-num-batched-tokens", 64, "--max-num-seqs", 4]
        for role in "prefill", "decode":
            fleet.add_worker(role, random_llama, vllm_flags=chunks, PYTHONPATH=path, **on_a_cpu)
        fleet.wait_for("prefill", "decode")
        for num_tokens, blocks in (33, 1), (150, 4):
            assert_handed_off(
                fleet, plain_llama, story(num_tokens), blocks, cache_salt=salt, max_tokens=6
            )
        assert fleet.workers()["decode"]["pulled_ahead_blocks"]
        for process in map(fleet.processes.get, ["prefill", "decode"]):
            assert "(v0.36.0)" in process.log()
            assert "Batch queue is enabled" in process.log()  # Only when it is asynchronous.
