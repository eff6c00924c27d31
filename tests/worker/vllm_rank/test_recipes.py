"""Published prefill/decode recipes, through kvrelay's checks of settings, cache kinds and pairing.

vLLM 0.35 builds each role's model with no weights, on a stand-in for a GPU. Nothing is computed.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support import recipes
from tests.support.tools import ROOT

NO_MODEL = "vLLM does not have the model"
# Every recipe that is not accepted, by its model, with words of the reason.
NOT_ACCEPTED = {
    "ascend": [
        ("DeepSeek-V4-Pro", "layout.group_block_sizes"),
        ("DeepSeek-V3.1", "layout.pipeline_parallel_size"),
    ],
    "gpu": [
        ("Kimi-K3", "layout.tensor_parallel_size"),
        ("DeepSeek-V4-Pro", "--api-server-count"),
        ("A.X-K2", NO_MODEL),
        ("Motif-3", NO_MODEL),
        ("Solar-Open2", NO_MODEL),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("hardware", NOT_ACCEPTED)
def test_nine_in_ten_are_accepted_and_the_rest_refused_by_name(hardware):
    path = os.pathsep.join([str(ROOT / ".venv/vllm-0.35"), os.environ.get("PYTHONPATH", "")])
    quiet = {"VLLM_LOGGING_LEVEL": "CRITICAL", "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(
        [sys.executable, "-m", recipes.__name__, hardware],
        env=os.environ | quiet | {"PYTHONPATH": path},
        cwd=ROOT,
        text=True,
    )
    published = recipes.read(hardware)
    verdicts = [json.loads(line) for line in output.splitlines()]
    assert [verdict.pop("recipe") for verdict in verdicts] == list(range(len(published)))
    others = [
        (recipe["model"], *verdict.values())
        for recipe, verdict in zip(published, verdicts, strict=True)
        if verdict
    ]
    assert len(others) == len(NOT_ACCEPTED[hardware]), others
    page = (ROOT / "docs/compatibility.md").read_text()
    for (model, reason), (name, words) in zip(others, NOT_ACCEPTED[hardware], strict=True):
        assert name in model and words in reason
        assert name in page
    accepted = len(published) - len(others)
    runnable = len(published) - sum(reason == NO_MODEL for _, reason in others)
    assert accepted >= 0.9 * len(published)
    assert f"| {len(published)} | {runnable} | {accepted} |" in page
