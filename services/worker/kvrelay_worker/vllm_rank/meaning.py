"""What decides the meaning of a cache's bytes, beside the weights and the pages' shapes.

Two workers pair only if all of it is equal. `tests/support/cache_fields.py` accounts for every
field of vLLM's cache descriptions and of the settings behind them, and fails on a new one.
"""

import dataclasses
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from kvrelay_worker.vllm_groups import Group, Keeps
from kvrelay_worker.vllm_rank.state_pages import shapes_without_draft_room

# The fields of a layer's KVCacheSpec that may differ. Any other is compared, known or not.
FREE_SPEC_FIELDS = {
    # The plan allows for these, or the layout compares them in its own way.
    *("block_size", "storage_block_size", "num_kv_heads"),
    # Padding, which no pull moves.
    *("page_size_padded", "block_stride_alignment"),
    # How many blocks a request keeps, for drafts or for the prefix cache.
    *("extra_retained_tokens", "num_speculative_blocks", "mamba_cache_mode"),
    *("num_prefill_checkpoint_blocks", "prefill_checkpoint_alignment"),
    # How a kernel reads the cache. All but the first two are vllm-ascend's.
    *("non_causal_multi_token_decode", "topk_buffer_width", "num_query_heads", "is_draft"),
    *("indexes_kv_by_block_stride", "block_table_block_size"),
}
# For each part of vLLM's configuration, the settings that change KV and that no spec shows.
COMPARED_SETTINGS = {
    "model_config": ("quantization_config", "model_class_overrides", "code_revision"),
    "cache_config": ("swa_bounded_replay", "sliding_window_cache_dtype"),
    "attention_config": ("backend_per_kind", "indexer_kv_dtype", "use_non_causal"),
    "lora_config": (
        *("target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
        *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
    ),
    "multimodal_config": (
        *("mm_processor_kwargs", "mm_device_do_normalize", "video_pruning_rate"),
        *("video_pruning_method", "mm_encoder_attn_dtype"),
    ),
}
COMPARED_VARIABLES = ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT",)


def settings_meaning(config: VllmConfig, groups: list[Group]) -> dict[str, str]:
    """The settings that give the cache's bytes their meaning, for Layout.meaning."""
    meaning = _changed_settings(config)
    meaning |= {name: "on" for name in COMPARED_VARIABLES if getattr(envs, name)}
    if any(group.keeps is Keeps.RECURRENT_STATE for group in groups):
        meaning["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS" if is_conv_state_dim_first() else "SD"
    if config.cache_config.cache_dtype.startswith("fp8"):  # Devices differ in what that is.
        meaning["fp8_dtype"] = _text(current_platform.fp8_dtype())
    return meaning


def spec_meaning(spec: Any, config: VllmConfig, is_split: bool) -> dict[str, str]:
    """The same for one layer. If it `is_split` by head, its tensors tell a state's shapes."""
    free = FREE_SPEC_FIELDS | ({"shapes", "num_heads"} if is_split else set())
    if hasattr(spec, "shapes"):  # These follow from a state's shapes, but count its draft room.
        free |= {"component_specs"}
    names = [field.name for field in dataclasses.fields(spec) if field.name not in free]
    values = {name: getattr(spec, name) for name in names} | {"spec": type(spec).__name__}
    if "shapes" in values:
        values["shapes"] = shapes_without_draft_room(spec, config.num_speculative_tokens)
    # A worker's record is in every handoff, so it says nothing of what is unset.
    return {name: _text(value) for name, value in values.items() if value not in (None, False)}


def _changed_settings(config: VllmConfig) -> dict[str, str]:
    """The COMPARED_SETTINGS that are not at their default. An absent part, as LoRA's, has none."""
    changed = {}
    for part_name, names in COMPARED_SETTINGS.items():
        owner = config.model_config if part_name == "multimodal_config" else config
        part = getattr(owner, part_name)
        for field in dataclasses.fields(part) if part else ():
            value = getattr(part, field.name, None)
            if field.name in names and value not in (field.default, None, {}):
                changed[field.name] = _text(value)
    return changed


def _text(value: object) -> str:
    """A value as text that is the same for equal values, in whatever order they were typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key}: {_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | set):
        return ", ".join(sorted(map(_text, value)))
    return str(getattr(value, "name", value)).replace("torch.", "")
