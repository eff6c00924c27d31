"""Published prefill/decode recipes, through kvrelay's checks of settings, cache kinds and pairing.

vLLM 0.36 builds each role's model with no weights, on a stand-in for a GPU. Nothing is computed.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support import recipes
from tests.support.tools import ROOT

NO_MODEL, NO_CONFIG = "vLLM does not have the model", "its configuration is not at hand"
# Every recipe that is not accepted, by its model, with words of the reason.
NOT_ACCEPTED = {
    "ascend": [
        ("DeepSeek-V4-Pro", "layout.group_block_sizes"),
        *[("GLM-5.3-Flash", NO_CONFIG)] * 2,
    ],
    "gpu": [
        ("DeepSeek-V4-Pro", "VLLM_USE_RUST_FRONTEND"),
        ("A.X-K2", NO_CONFIG),
        ("Motif-3", NO_CONFIG),
        ("Solar-Open2", NO_MODEL),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("hardware", NOT_ACCEPTED)
def test_19_in_20_are_accepted_and_the_rest_refused_by_name(hardware):
    path = os.pathsep.join([str(ROOT / ".venv/vllm-0.36"), os.environ.get("PYTHONPATH", "")])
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
    runnable = len(published) - sum(reason in (NO_MODEL, NO_CONFIG) for _, reason in others)
    assert accepted >= 0.95 * runnable
    assert f"| {len(published)} | {runnable} | {accepted} |" in page
