"""What a worker sets on vLLM's arguments on an NPU."""

from argparse import Namespace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kvrelay_worker.ascend.decode_only import why_no_prefill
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


def test_variable_that_vllm_ascend_no_longer_reads_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_MLAPO", "0")
    assert applied(tmp_path, "kv_consumer", is_mla=True)[1] == {KEEP: True}


def test_prefill_of_a_c8_checkpoint_stays_a_producer(tmp_path):
    (tmp_path / "quant_model_description.json").write_text('{"kv_cache_type": "C8"}')
    assert applied(tmp_path, "kv_producer") == ("kv_producer", {})


RECOMPUTE = "recompute_scheduler_enable"


@pytest.mark.parametrize(
    ("kv_role", "given", "why"),
    [
        ("kv_consumer", {RECOMPUTE: True}, RECOMPUTE),
        ("kv_consumer", {"scheduler_config": {RECOMPUTE: "true"}}, RECOMPUTE),
        ("kv_consumer", {KEEP: False}, KEEP),
        ("kv_consumer", {}, ""),
        ("kv_producer", {RECOMPUTE: True}, ""),
        ("kv_consumer", {RECOMPUTE: True, "scheduler_config": {RECOMPUTE: False}}, ""),
        ("kv_consumer", {RECOMPUTE: True, "decoder_append_prefill_enable": True}, ""),
        ("kv_consumer", {KEEP: False, "enable_mlapo": False}, ""),
    ],
)
def test_settings_under_which_decode_must_not_prefill(kv_role, given, why):
    config = Mock(additional_config=given, kv_transfer_config=Mock(kv_role=kv_role))
    assert why_no_prefill(config).partition(" ")[0] == why


def test_other_hardware_is_left_alone():
    apply_npu_defaults(Namespace(), "cuda", None)
