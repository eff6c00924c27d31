"""Describes the tensors that vLLM hands a rank's connector."""

import platform
from collections.abc import Mapping
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.cache import Cache, CacheTensor
from kvrelay_worker.engine.model import layer_specs


def describe_cache(kv_caches: Mapping[str, Any], config: KVCacheConfig) -> Cache:
    specs = layer_specs(config)
    tensors: dict[int, CacheTensor] = {}  # By address, as layers that share KV alias one tensor.
    for group, group_spec in enumerate(config.kv_cache_groups):
        for name in sorted(group_spec.layer_names):
            layer = kv_caches[name]
            parts = [layer] if isinstance(layer, torch.Tensor) else list(layer)
            parts = [part for part in parts if part is not None and part.numel()]
            row_bytes = sum(part[0].numel() * part.element_size() for part in parts)
            rows_per_block = max(1, specs[name].real_page_size_bytes // row_bytes)
            for index, part in enumerate(parts):
                if part.shape[0] < config.num_blocks * rows_per_block:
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
                )
                tensors.setdefault(tensor.address, tensor)
    device = parts[0].device
    return Cache(tuple(tensors.values()), config.num_blocks, device.type, device.index or 0)


def describe_layout(cache: Cache, config: VllmConfig, cache_config: KVCacheConfig) -> Layout:
    kv_dtype = config.cache_config.cache_dtype
    return Layout(
        block_size=cache_config.kv_cache_groups[0].kv_cache_spec.block_size,
        tensor_parallel_size=config.parallel_config.tensor_parallel_size,
        kv_dtype=str(config.model_config.dtype if kv_dtype == "auto" else kv_dtype).removeprefix(
            "torch."
        ),
        page_format=_page_format(cache, config),
        pages=cache.pages_digest(),
    )


def _page_format(cache: Cache, config: VllmConfig) -> str:
    parts = ["vllm-" + ".".join(vllm.__version__.split(".")[:2])]
    parts += sorted(backend.__name__ for backend in get_current_attn_backends(config))
    if cache.device_type == "cpu":
        # The CPU backend packs a head's page to suit its instruction set.
        uses_amx = (
            torch.cpu._is_amx_tile_supported() and config.model_config.dtype == torch.bfloat16
        )
        parts.append("amx" if uses_amx else platform.machine())
    return "/".join(parts)
