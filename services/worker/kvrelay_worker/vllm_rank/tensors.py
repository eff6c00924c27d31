"""Turns the KV tensors that vLLM gives a rank's connector into a Cache and a Layout."""

import platform
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.kv.cache import Axis, Cache, CacheTensor, WithoutDrafter
from kvrelay_worker.vllm_groups import Group, Keeps, cache_groups, handoff_block_sizes
from kvrelay_worker.vllm_model import (
    is_drafters,
    speculative_method,
    tokens_left_out,
    total_kv_heads,
)
from kvrelay_worker.vllm_rank.ascend_pages import as_stored
from kvrelay_worker.vllm_rank.meaning import cache_meaning
from kvrelay_worker.vllm_rank.staging import StagedDevice
from kvrelay_worker.vllm_rank.state_pages import without_draft_room

_KNOWN_PACKING = "vllm-0.32/CPUAttentionBackend/x86_64"


def describe_cache(
    kv_caches: Mapping[str, Any], config: VllmConfig, cache_config: KVCacheConfig
) -> Cache:
    """Works out where each block lies in a rank's KV tensors. Raises SetupError if it cannot."""
    heads_per_rank = max(1, total_kv_heads(config) // config.parallel_config.tensor_parallel_size)
    # By group and address: layers that share KV count once, but different groups stay separate.
    found: dict[tuple[int, int], tuple[CacheTensor, torch.Tensor]] = {}
    for group, described in enumerate(cache_groups(config, cache_config)):
        for name, spec in sorted(described.specs.items()):
            layer = kv_caches[name]
            parts = [layer] if isinstance(layer, torch.Tensor) else list(layer)
            parts = [part for part in parts if part is not None and part.numel()]
            parts = as_stored(parts, spec, config.quant_config)
            row_bytes = sum(part[0].numel() * part.element_size() for part in parts)
            rows_per_block = max(1, spec.real_page_size_bytes // row_bytes)
            parts = without_draft_room(parts, spec, config.num_speculative_tokens)
            for index, part in enumerate(parts):
                if part.shape[0] < cache_config.num_blocks * rows_per_block:
                    shape = tuple(part.shape)
                    raise SetupError(f"{name} has shape {shape}, which does not start with blocks")
                tensor = CacheTensor.from_strides(
                    f"{name}.{index}",
                    group,
                    part.data_ptr(),
                    part.shape,
                    part.stride(),
                    part.element_size(),
                    rows_per_block,
                    _head_axis(spec, part, len(parts), heads_per_rank),
                )
                if _is_replicated(spec):
                    tensor = replace(tensor, head_axis=None, is_replicated=True)
                tensor = replace(tensor, is_drafters=is_drafters(config, name))
                found.setdefault((group, tensor.address), (tensor, part))
    cache = _cache_of(list(found.values()), cache_config.num_blocks)
    if _has_known_packing(cache, config, cache_config):
        halves = (half for tensor in cache.tensors for half in _keys_and_values(tensor))
        return replace(cache, by_token=tuple(halves))
    return cache


def _has_known_packing(cache: Cache, config: VllmConfig, cache_config: KVCacheConfig) -> bool:
    """Whether a test has shown how tokens lie in these pages. A guess could give wrong text."""
    group, *others = cache_groups(config, cache_config)
    return (
        _page_format(cache, config) == _KNOWN_PACKING
        and not others
        and group.keeps is Keeps.ALL
        and config.cache_config.cache_dtype == "auto"
        and all(spec.head_size == spec.head_size_v for spec in group.specs.values())
        and all([axis.index for axis in t.axes] in ([1, 2, 3], [2, 3]) for t in cache.tensors)
    )


def _keys_and_values(tensor: CacheTensor) -> list[CacheTensor]:
    """Splits a tensor in two. Despite its shape, a head holds K by dimension, then V by token."""
    *heads, tokens, content = tensor.axes
    item = tensor.item_bytes
    width = content.size // 2
    keys = Axis(3, width, tokens.size * item), Axis(2, tokens.size, item)
    values = Axis(2, tokens.size, width * item), Axis(3, width, item)
    values_at = tensor.address + tokens.size * width * item
    return [
        replace(tensor, axes=(*heads, *keys), token_axis=2),
        replace(tensor, axes=(*heads, *values), token_axis=2, address=values_at),
    ]


def _is_replicated(spec: Any) -> bool:
    """Whether every tensor-parallel rank holds the same bytes, as of MLA's latents and indexers."""
    is_latent = any("MLA" in base.__name__ for base in type(spec).__mro__)
    is_whole = getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)
    return is_whole or (is_latent and spec.num_kv_heads == 1)


def _head_axis(spec: Any, part: torch.Tensor, num_parts: int, heads: int) -> int | None:
    """The axis that counts this rank's KV heads and nothing else, or None if that is uncertain."""
    if part.dim() != 4 or getattr(spec, "num_kv_heads", None) != heads:
        return None
    if getattr(spec, "num_head_slots", None) or getattr(spec, "state_content_bytes", None):
        return None
    # vLLM's own views are [blocks, heads, tokens, content]. Ascend's K and V have either order.
    axes = [axis for axis in ((1,) if num_parts == 1 else (1, 2)) if part.shape[axis] == heads]
    return axes[0] if len(axes) == 1 else None


def _cache_of(found: list[tuple[CacheTensor, torch.Tensor]], num_blocks: int) -> Cache:
    tensors = [tensor for tensor, _ in found]
    sharded = [tensor for tensor in tensors if not tensor.is_replicated]
    positions = {Cache((tensor,), num_blocks).head_position() for tensor in sharded}
    if len(positions) > 1 or any(tensor.head_axis is None for tensor in sharded):
        tensors = [replace(tensor, head_axis=None) for tensor in tensors]
    parts = [part for _, part in found]
    place = parts[0].device
    device = None if place.type == "cpu" else StagedDevice(tensors, parts, num_blocks)
    return Cache(tuple(tensors), num_blocks, place.type, place.index or 0, device)


def describe_layout(cache: Cache, config: VllmConfig, cache_config: KVCacheConfig) -> Layout:
    """The layout of this rank's cache. Pipeline stages may differ, and are combined later."""
    model = config.model_config
    kv_dtype = config.cache_config.cache_dtype
    parallel = config.parallel_config
    groups = cache_groups(config, cache_config)
    block_sizes = handoff_block_sizes(groups)
    left_out = tokens_left_out(config, groups)
    context_ranks = parallel.decode_context_parallel_size
    context_parallelism = ""
    if context_ranks > 1:
        context_parallelism = f"{context_ranks}x{parallel.cp_kv_cache_interleave_size}"
    splits_by_head = all(t.is_replicated or t.head_axis is not None for t in cache.tensors)
    return Layout(
        block_size=next(filter(None, block_sizes), groups[0].block_size),
        group_block_sizes=block_sizes,
        tensor_parallel_size=parallel.tensor_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        kv_dtype=str(model.dtype if kv_dtype == "auto" else kv_dtype).removeprefix("torch."),
        page_format=_page_format(cache, config),
        pages=cache.pages_digest(),
        pages_without_drafter=_pages_without_drafter(cache, config, groups),
        num_kv_heads=total_kv_heads(config) if splits_by_head and not context_parallelism else 0,
        head_position=cache.head_position(),
        splits_by_token=bool(cache.by_token),
        stops_short=left_out > 0,
        more_left_out=max(0, left_out - 1),
        context_parallelism=context_parallelism,
        speculative_method=speculative_method(config),
        meaning=cache_meaning(config, groups),
    )


def _pages_without_drafter(cache: Cache, config: VllmConfig, groups: list[Group]) -> str:
    """What `pages` and `page_format` would be. A drafter may have another attention backend."""
    if not speculative_method(config):
        return ""
    own = [name for group in groups for name in group.specs if not is_drafters(config, name)]
    return cache.pages_digest(WithoutDrafter(None)) + _page_format(cache, config, own)


def _page_format(cache: Cache, config: VllmConfig, layers: list[str] | None = None) -> str:
    """Names what packs a page's bytes: vLLM's release, its backends, and any CPU's kind."""
    parts = ["vllm-" + ".".join(vllm.__version__.split(".")[:2])]
    parts += sorted(backend.__name__ for backend in get_current_attn_backends(config, layers))
    if cache.device_type == "cpu":
        # The CPU backend packs a head's page to suit its instruction set.
        uses_amx = (
            torch.cpu._is_amx_tile_supported() and config.model_config.dtype == torch.bfloat16
        )
        parts.append("amx" if uses_amx else platform.machine())
    return "/".join(parts)
