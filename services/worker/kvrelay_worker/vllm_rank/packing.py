"""How tokens lie within a block, where that is known. A guess could give wrong text.

A kernel keeps a block as rows, each of which holds a run of tokens in any packing of its own. So
blocks can always be cut into rows, and rows into fewer tokens only for the backends named here.
"""

import platform
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

from kvrelay_worker.kv.tensor import Axis, CacheTensor
from kvrelay_worker.vllm_groups import Group, Keeps

# On NVIDIA's GPUs, these write each token where the view [rows, heads, tokens, content] says.
_AS_VIEWED = {
    *("FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend"),
    *("FlashAttnMLABackend", "FlashMLABackend", "FlashInferMLABackend"),
    *("CutlassMLABackend", "TritonMLABackend"),
}
# Other types of cache keep their scales apart from their tokens.
_PLAIN_TYPES = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}
_TOKEN_AXIS = 2
# The one packing on a CPU that a test has shown.
_KNOWN_ON_CPU = "vllm-0.32/x86_64", "CPUAttentionBackend", "auto"


def engine_format(config: VllmConfig, device_type: str) -> str:
    """What packs a page's bytes, beside its layer's backend: vLLM's release, and a CPU's kind."""
    release = "vllm-" + ".".join(vllm.__version__.split(".")[:2])
    if device_type != "cpu":
        return release
    uses_amx = torch.cpu._is_amx_tile_supported() and config.model_config.dtype == torch.bfloat16
    return f"{release}/{'amx' if uses_amx else platform.machine()}"


def backend_of(config: VllmConfig, layer_name: str) -> str:
    return "/".join(sorted(b.__name__ for b in get_current_attn_backends(config, [layer_name])))


def row_tokens(group: Group, spec: Any, rows_per_block: int, config: VllmConfig) -> int:
    """The tokens in one row on one rank, or 0 if the layer's blocks must move whole.

    A window's must: a larger block would begin with tokens that the source has dropped.
    """
    parallel = config.parallel_config
    tokens, left_over = divmod(spec.block_size, rows_per_block)
    if group.keeps is not Keeps.ALL or left_over:
        return 0
    if parallel.decode_context_parallel_size > 1:
        is_dealt = group.block_size > spec.block_size and getattr(spec, "tokens_per_state", 1) == 1
        if not is_dealt or tokens % parallel.cp_kv_cache_interleave_size:
            return 0
    return int(tokens)


def token_axis(
    part: torch.Tensor, tokens: int, spec: Any, layer_name: str, config: VllmConfig
) -> int | None:
    """The axis by which a row of so many tokens can be cut. On a CPU, see `as_packed_on_cpu`."""
    if not tokens or part.dim() != 4 or part.shape[_TOKEN_AXIS] != tokens:
        return None
    backend = backend_of(config, layer_name)
    dtype = config.cache_config.cache_dtype
    if part.device.type == "cpu":
        is_known = (engine_format(config, "cpu"), backend, dtype) == _KNOWN_ON_CPU
        is_known = is_known and part[0].is_contiguous() and spec.head_size == spec.head_size_v
    else:
        is_known = backend in _AS_VIEWED and dtype in _PLAIN_TYPES and not torch.version.hip
    return _TOKEN_AXIS if is_known else None


def as_packed_on_cpu(tensors: Sequence[CacheTensor]) -> tuple[CacheTensor, ...]:
    """Despite its shape, a head holds its K by dimension, and then its V by token."""
    packed = []
    for tensor in tensors:
        if tensor.token_axis is None:
            packed.append(tensor)
            continue
        *outer, tokens, content = tensor.axes
        item = tensor.item_bytes
        width = content.size // 2
        keys = Axis(3, width, tokens.size * item), Axis(_TOKEN_AXIS, tokens.size, item)
        values = Axis(_TOKEN_AXIS, tokens.size, width * item), Axis(3, width, item)
        values_at = tensor.address + tokens.size * width * item
        packed.append(replace(tensor, axes=(*outer, *keys)))
        packed.append(replace(tensor, axes=(*outer, *values), address=values_at))
    return tuple(packed)
