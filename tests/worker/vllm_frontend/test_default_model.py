"""The default model is always the same commit, unless its user names another."""

import contextlib
import os
import re
from unittest import mock

import pytest

from harness.fleet import Fleet
from kvrelay.default_model import DEFAULT_MODEL
from kvrelay.default_model import DEFAULT_MODEL_REVISION as PINNED
from kvrelay_worker.vllm_frontend.launch import parse_flags


@pytest.mark.parametrize(
    ("model", "flags", "revisions"),
    [
        # vLLM takes the model's revision for a tokenizer that has none.
        (DEFAULT_MODEL, "", (PINNED, None)),
        (DEFAULT_MODEL, "--revision mine", ("mine", None)),
        (DEFAULT_MODEL, "--tokenizer-revision mine", (PINNED, "mine")),
        (DEFAULT_MODEL, "--tokenizer an/other", (PINNED, "main")),
        (DEFAULT_MODEL, "--tokenizer an/other --tokenizer-revision mine", (PINNED, "mine")),
        (DEFAULT_MODEL, "--hf-config-path an/other", (None, None)),
        ("an/other", "", (None, None)),
    ],
)
def test_pin_applies_only_to_the_default_models_repository(model, flags, revisions):
    with mock.patch.dict(os.environ):
        args = parse_flags(model, flags.split())
    assert (args.revision, args.tokenizer_revision) == revisions


@pytest.mark.slow
def test_first_download_asks_only_for_the_pinned_commit_and_finds_its_weights(tmp_path):
    # HF_DEBUG logs every request to the hub.
    variables = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_DEBUG": "1"}
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        worker = fleet.add_worker("decode", DEFAULT_MODEL, HF_HUB_VERBOSITY="debug", **variables)
        fleet.wait_for("decode")
        answer = fleet.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in answer["choices"][0]["message"]["content"]
    asked = re.findall(rf"{DEFAULT_MODEL}/(?:resolve|revision|tree)/(\w+)", worker.log())
    assert set(asked) == {PINNED}
    assert [path.name for path in tmp_path.glob("hub/*/snapshots/*")] == [PINNED]
    assert list(tmp_path.glob("hub/*/refs/main")) == []
    assert "found no weight files" not in worker.log()
