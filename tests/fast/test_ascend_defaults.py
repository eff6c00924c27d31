"""What a worker sets on vLLM's arguments on an NPU."""

import json
from argparse import Namespace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay_worker.ascend.defaults import apply_npu_defaults

KEEP = "mlapo_keep_prefill_weights"


def applied(folder, kv_role, is_mla=False, **additional):
    transfer = SimpleNamespace(kv_role=kv_role)
    args = Namespace(kv_transfer_config=transfer, additional_config=additional)
    model = SimpleNamespace(model=str(folder), is_deepseek_mla=is_mla)
    engine_args = Mock()
    engine_args.from_cli_args(args).create_model_config.return_value = model
    apply_npu_defaults(args, "npu", engine_args)
    return transfer.kv_role, args.additional_config


@pytest.mark.parametrize(
    ("kv_role", "is_mla", "given", "added"),
    [
        ("kv_consumer", True, {"enable_cpu_binding": True}, {KEEP: True}),
        ("kv_consumer", True, {KEEP: False}, {}),
        ("kv_producer", True, {}, {}),
        # vllm-ascend refuses the setting in these.
        ("kv_consumer", False, {}, {}),
        ("kv_consumer", True, {"enable_mlapo": False}, {}),
        ("kv_consumer", True, {"enable_mlapo": "false"}, {}),
        ("kv_consumer", True, {"enable_mlapo": 0}, {}),
    ],
)
def test_decode_keeps_the_weights_for_a_local_prefill(tmp_path, kv_role, is_mla, given, added):
    assert applied(tmp_path, kv_role, is_mla, **given) == (kv_role, given | added)


def test_variable_can_turn_mlapo_off_too(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "0")
    assert applied(tmp_path, "kv_consumer", is_mla=True)[1] == {}


@pytest.mark.parametrize(
    ("description", "kv_role"),
    [
        (json.dumps({"kv_cache_type": "C8"}), "kv_consumer"),
        (json.dumps({"model_quant_type": "W8A8"}), "kv_producer"),
        ("[", "kv_producer"),
    ],
)
def test_prefill_of_a_c8_checkpoint_keeps_the_cache_that_decode_has(tmp_path, description, kv_role):
    (tmp_path / "quant_model_description.json").write_text(description)
    assert applied(tmp_path, "kv_producer") == (kv_role, {})


def test_other_hardware_is_left_alone():
    apply_npu_defaults(Namespace(), "cuda", None)
