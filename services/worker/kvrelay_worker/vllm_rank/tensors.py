"""Turns the KV tensors that vLLM gives a rank's connector into a Cache."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.errors import SetupError
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.share import DRAFTER_LAYER
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.vllm_groups import Group, Keeps, cache_groups
from kvrelay_worker.vllm_model import is_drafters, layer_number, total_kv_heads
from kvrelay_worker.vllm_rank import packing
from kvrelay_worker.vllm_rank.ascend_pages import as_stored
from kvrelay_worker.vllm_rank.staging import StagedDevice
from kvrelay_worker.vllm_rank.state_pages import Part, state_parts

_Found = list[tuple[CacheTensor, torch.Tensor]]


def describe_cache(
    kv_caches: Mapping[str, Any], config: VllmConfig, cache_config: KVCacheConfig, rank: int
) -> Cache:
    """Works out where each block lies in a tensor-parallel rank's KV. Raises SetupError."""
    found: _Found = []
    for number, group in enumerate(cache_groups(config, cache_config)):
        # By address, so that layers which share KV count once.
        in_group: dict[int, tuple[CacheTensor, torch.Tensor]] = {}
        for name in sorted(group.specs):
            for tensor, part in _tensors(name, kv_caches[name], group, config, cache_config):
                first_head = (
                    rank * tensor.total_heads // config.parallel_config.tensor_parallel_size
                )
                tensor = replace(tensor, group=number, first_head=first_head)
                in_group.setdefault(tensor.address, (tensor, part))
        found += _cut_alike(list(in_group.values()))
    tensors = tuple(tensor for tensor, _ in found)
    parts = [part for _, part in found]
    place = parts[0].device
    num_blocks = cache_config.num_blocks
    if place.type == "cpu":
        return Cache(tensors, num_blocks, as_packed=packing.as_packed_on_cpu(tensors))
    device = StagedDevice(tensors, parts, num_blocks)
    return Cache(tensors, num_blocks, place.type, place.index or 0, device)


def _tensors(
    name: str, layer: Any, group: Group, config: VllmConfig, cache_config: KVCacheConfig
) -> Iterator[tuple[CacheTensor, torch.Tensor]]:
    """Each of a layer's tensors, as it is described and as torch has it."""
    spec = group.specs[name]
    parts = [layer] if isinstance(layer, torch.Tensor) else list(layer)
    parts = [part for part in parts if part is not None and part.numel()]
    parts = as_stored(parts, spec, config.quant_config)
    row_bytes = sum(part[0].numel() * part.element_size() for part in parts)
    rows_per_block = max(1, spec.real_page_size_bytes // row_bytes)
    if group.keeps is Keeps.RECURRENT_STATE:
        split = state_parts(parts, spec, name, config)
    else:
        split = [_attention_part(part, len(parts), spec, name, config) for part in parts]
    row_tokens = packing.row_tokens(group, spec, rows_per_block, config)
    for index, (part, head_axis, total_heads) in enumerate(split):
        if part.shape[0] < cache_config.num_blocks * rows_per_block:
            shape = tuple(part.shape)
            raise SetupError(f"{name} has shape {shape}, which does not start with blocks")
        if _is_replicated(spec):
            head_axis = None
            total_heads = 1
        place = part.data_ptr(), part.shape, part.stride(), part.element_size()
        tensor = replace(
            CacheTensor.from_strides(f"{name}.{index}", 0, *place, rows_per_block, head_axis),
            total_heads=total_heads,
            row_tokens=row_tokens,
            token_axis=packing.token_axis(part, row_tokens, spec, name, config),
            layer=DRAFTER_LAYER if is_drafters(config, name) else layer_number(name) or 0,
        )
        yield tensor, part


def _cut_alike(found: _Found) -> _Found:
    """A group's blocks can be cut only if all its tensors have rows of one size."""
    if len({tensor.row_tokens for tensor, _ in found}) <= 1:
        return found
    return [(replace(tensor, row_tokens=0, token_axis=None), part) for tensor, part in found]


def _is_replicated(spec: Any) -> bool:
    """Whether every tensor-parallel rank holds the same bytes, as of MLA's latents and indexers."""
    is_latent = any("MLA" in base.__name__ for base in type(spec).__mro__)
    is_whole = getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)
    return is_whole or (is_latent and spec.num_kv_heads == 1)


def _attention_part(
    part: torch.Tensor, num_parts: int, spec: Any, name: str, config: VllmConfig
) -> Part:
    """With the axis that counts this rank's KV heads and nothing else, if that is certain."""
    total_heads = total_kv_heads(config, name)
    heads = max(1, total_heads // config.parallel_config.tensor_parallel_size)
    is_packed = getattr(spec, "num_head_slots", None) or getattr(spec, "state_content_bytes", None)
    if not total_heads or is_packed or part.dim() != 4 or getattr(spec, "num_kv_heads", 0) != heads:
        return Part(part)
    # vLLM's own views are [blocks, heads, tokens, content]. Ascend's K and V have either order.
    axes = [axis for axis in ((1,) if num_parts == 1 else (1, 2)) if part.shape[axis] == heads]
    return Part(part, axes[0], total_heads) if len(axes) == 1 else Part(part)
