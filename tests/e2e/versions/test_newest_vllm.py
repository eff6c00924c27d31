"""The newest vLLM's official package, with the model runner that GPUs use.

It has no CPU kernels, so it borrows the installed build's, and Triton interprets its own. That is
slow, so each fleet shows several things. The plain servers run the installed vLLM.
"""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import vllm
from prometheus_client.parser import text_string_to_metric_families

from harness import models
from harness.fleet import Fleet, PlainServer, Server
from harness.models import story
from harness.processes import eventually
from tests.doubles import async_cpu
from tests.e2e.requests.test_media import about, ask_both, encoded
from tests.support import drafters
from tests.support.answers import assert_same, text_of
from tests.support.handoffs import assert_handed_off
from tests.support.moving import NAMES, MovingFleet, assert_moves
from tests.support.tools import ROOT

NEWEST = ROOT / ".venv/vllm-0.36"
CHUNKS = ["--max-num-batched-tokens", 64, "--max-num-seqs", 4]
DOUBLES = [
    *("--scheduler-cls", "tests.doubles.preempting_async.Scheduler"),
    *("--worker-extension-cls", "tests.doubles.older_kernels.Loaded"),
]
# Logprobs show a wrong block that happens to leave the text alone.
SHORT = {"max_tokens": 6, "logprobs": 1}


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """The variables with which an engine runs the newest vLLM, and schedules asynchronously."""
    folder = tmp_path_factory.mktemp("newest")
    # A copy, since in NEWEST itself the kernels crash other tests on a CPU without AVX-512.
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(NEWEST, folder / "copy", copy_function=os.symlink, ignore=skipped)
    # What Python compiles goes to NEWEST, and so outlasts the run.
    for package in {file.parent for file in NEWEST.rglob("*.py")}:
        (compiled := package / "__pycache__").mkdir(exist_ok=True)
        (folder / "copy" / compiled.relative_to(NEWEST)).symlink_to(compiled)
    for kernels in Path(vllm.__file__).parent.glob("_C*.so"):
        (folder / "copy/vllm" / kernels.name).symlink_to(kernels)
    path = [folder / "copy", async_cpu.install(folder / "plugin")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_LOGGING_LEVEL": "DEBUG",
    }


@pytest.fixture
def start(tmp_path, newest):
    """Starts a MovingFleet on the newest vLLM, and a plain server."""
    with contextlib.ExitStack() as stack:

        def start(model, flags=(), **options):
            # The installed vLLM cannot cache a Mamba's prefixes on a CPU, though the newest can.
            plain = PlainServer(model, tmp_path, [*flags, "--no-enable-prefix-caching"])
            stack.callback(plain.close)
            fleet = MovingFleet(tmp_path, model, [*CHUNKS, *DOUBLES, *flags], **options, **newest)
            stack.callback(fleet.close)
            assert_is_newest_and_asynchronous(fleet.wait_until_ready())
            return fleet, plain.wait_until_ready()

        yield start


def assert_is_newest_and_asynchronous(fleet):
    for name in fleet.workers():
        assert "(v0.36.0)" in fleet.processes[name].log()
        assert "Batch queue is enabled" in fleet.processes[name].log()


def vllm_count(fleet, counter, names):
    """The sum of one of vLLM's own counters over these workers."""
    total = 0
    for name in names:
        worker = Server(int(fleet.workers()[name]["metrics_endpoint"].rpartition(":")[2]))
        for family in text_string_to_metric_families(worker.http.get("/metrics").text):
            total += sum(s.value for s in family.samples if s.name == f"vllm:{counter}_total")
    return total


def assert_hands_off_through_preemptions(fleet, plain, salt):
    """Prefill is preempted in the middle of the prompt, and decode in the middle of the answer."""
    options = SHORT | {"max_tokens": 16}
    with fleet.counting(pulls=1, preempted=1):
        answer = fleet.complete(story(300), cache_salt=f"preempt-{salt}", **options)
    assert_same(answer["choices"], plain.complete(story(300), **options)["choices"])
    for names in NAMES[:1], NAMES[1:]:
        eventually(lambda names=names: vllm_count(fleet, "num_preemptions", names) == 1)


def test_handoff_with_asynchronous_scheduling(tmp_path, newest, random_llama, plain_llama, salt):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for role in "prefill", "decode":
            fleet.add_worker(role, random_llama, vllm_flags=CHUNKS, **newest)
        fleet.wait_for("prefill", "decode")
        assert_is_newest_and_asynchronous(fleet)
        for num_tokens, blocks in (33, 1), (150, 4):
            assert_handed_off(
                fleet, plain_llama, story(num_tokens), blocks, cache_salt=salt, max_tokens=6
            )
        assert fleet.workers()["decode"]["pulled_ahead_blocks"]


@pytest.mark.slow
def test_windows_and_images(start, tmp_path, salt):
    model = models.save_random_idefics(tmp_path / "model", has_windows=True)
    fleet, plain = start(model, ["--skip-mm-profiling"])
    # Five blocks of the full layer, and the three that the window reaches into.
    assert_handed_off(fleet, plain, story(150), 5 + 3, **SHORT)
    answers = [ask_both((fleet, plain), about(seed), max_tokens=6) for seed in (1, 2)]
    assert text_of(answers[0]) != text_of(answers[1])
    assert [encoded(fleet, name) for name in NAMES] == [2, 0, 0]
    assert_hands_off_through_preemptions(fleet, plain, salt)
    assert_moves(fleet, plain, salt, {"not_cached"}, max_tokens=48)


@pytest.mark.slow
def test_mamba_hybrid(start, tmp_path, salt):
    fleet, plain = start(models.save_random_hybrid(tmp_path / "model"), lends=False)
    assert_handed_off(fleet, plain, story(150), **SHORT)
    assert_hands_off_through_preemptions(fleet, plain, salt)
    assert_moves(fleet, plain, salt, max_tokens=32)


@pytest.mark.slow
def test_eagle3(start, tmp_path, salt):
    model, config = drafters.save_llama_with_eagle3(tmp_path)
    fleet, plain = start(model, drafters.flags(config, 2))
    assert_handed_off(fleet, plain, story(150), **SHORT)
    assert_hands_off_through_preemptions(fleet, plain, salt)
    assert_moves(fleet, plain, salt, max_tokens=64)
    drafted, accepted = (
        vllm_count(fleet, f"spec_decode_num_{kind}_tokens", NAMES[1:])
        for kind in ("draft", "accepted")
    )
    assert 0.1 * drafted < accepted < 0.9 * drafted
