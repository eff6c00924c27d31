"""What a worker sets on vLLM's arguments on an NPU, where vllm-ascend acts on the `kv_role`."""

import json
import logging
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_KEEP_WEIGHTS = "mlapo_keep_prefill_weights"
# What vllm-ascend's settings take for false.
_FALSE = ("0", "false", "f", "no", "n", "off")


def apply_npu_defaults(args: Namespace, device_type: str, engine_args: Any) -> None:
    """`args` has its connector already. `engine_args` is vLLM's class for such arguments."""
    if device_type != "npu":
        return
    model, transfer = engine_args.from_cli_args(args).create_model_config(), args.kv_transfer_config
    if model.is_deepseek_mla:
        if transfer.kv_role == "kv_consumer":
            _keep_prefill_weights(args)
    elif transfer.kv_role == "kv_producer" and _has_c8_cache(Path(model.model)):
        # A producer would keep 16 bits, and leave it to its connector to quantize them.
        transfer.kv_role = "kv_consumer"
        log.info("telling vllm-ascend that this is a consumer, so that its cache has 8 bits too")


def _keep_prefill_weights(args: Namespace) -> None:
    """A consumer would free them, and crash at its first short prompt or fallback."""
    given = args.additional_config or {}
    mlapo = given.get("enable_mlapo", os.environ.get("VLLM_ASCEND_ENABLE_MLAPO", True))
    # Without MLAPO nothing is freed, and vllm-ascend refuses the setting.
    if _KEEP_WEIGHTS not in given and str(mlapo).lower() not in _FALSE:
        args.additional_config = {**given, _KEEP_WEIGHTS: True}
        log.info("setting %s, so that this worker can prefill a prompt itself", _KEEP_WEIGHTS)


def _has_c8_cache(folder: Path) -> bool:
    try:
        description = json.loads((folder / "quant_model_description.json").read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(description, dict) and description.get("kv_cache_type") == "C8"
