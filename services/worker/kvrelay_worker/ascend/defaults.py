"""What a worker sets on vLLM's arguments on an NPU, where vllm-ascend acts on the `kv_role`."""

import logging
from argparse import Namespace
from typing import Any

from kvrelay_worker.ascend.decode_only import KEEP_WEIGHTS, is_on

log = logging.getLogger(__name__)


def apply_npu_defaults(args: Namespace, device_type: str, engine_args: Any) -> None:
    """Lets an MLA model's decode worker prefill, by keeping weights that vllm-ascend would free.

    `args` has its connector already. `engine_args` is vLLM's class for such arguments.
    """
    if device_type != "npu" or args.kv_transfer_config.kv_role != "kv_consumer":
        return
    given = args.additional_config or {}
    # Without MLAPO nothing is freed, and vllm-ascend refuses the setting.
    if KEEP_WEIGHTS in given or not is_on(given.get("enable_mlapo", True)):
        return
    if engine_args.from_cli_args(args).create_model_config().is_deepseek_mla:
        args.additional_config = {**given, KEEP_WEIGHTS: True}
        log.info("setting %s, so that this worker can prefill a prompt itself", KEEP_WEIGHTS)
