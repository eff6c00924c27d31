"""The settings under which vllm-ascend counts on a decode engine never computing a prompt."""

from typing import Any

KEEP_WEIGHTS = "mlapo_keep_prefill_weights"
# What vllm-ascend's settings take for true.
_TRUE = ("1", "true", "t", "yes", "y", "on")


def is_on(value: object) -> bool:
    """Whether vllm-ascend takes a setting's value for true."""
    return str(value).lower() in _TRUE


def why_no_prefill(config: Any) -> str:
    """Why the engine with this VllmConfig must never compute a prompt. Empty if it may."""
    if config.kv_transfer_config.kv_role != "kv_consumer":
        return ""
    given = config.additional_config if isinstance(config.additional_config, dict) else {}
    scheduler = given | (given.get("scheduler_config") or {})
    # Data-parallel ranks may then skip agreeing on a step's size. One that prefills would choose
    # another way to reach the experts than its peers, and all of them would hang.
    may_append = is_on(scheduler.get("decoder_append_prefill_enable"))
    if is_on(scheduler.get("recompute_scheduler_enable")) and not may_append:
        return "recompute_scheduler_enable is on"
    has_mlapo = is_on(given.get("enable_mlapo", True))
    keeps_weights = is_on(given.get(KEEP_WEIGHTS, True))
    if has_mlapo and not keeps_weights and config.model_config.is_deepseek_mla:
        return f"{KEEP_WEIGHTS} is off"
    return ""
