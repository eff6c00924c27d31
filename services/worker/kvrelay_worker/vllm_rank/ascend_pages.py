"""vllm-ascend's 8-bit cache for grouped attention, which it calls C8."""

import copy
from typing import Any

import torch


def keep_c8_whole(model: Any) -> None:
    """Makes a loaded model's C8 layers work as they do in a server that has no connector.

    With one, a producer keeps 16 bits for its connector to quantize. And a consumer computes no
    attention for a prompt, and leaves its output unwritten.
    """
    for layer in model.modules():
        attention = getattr(layer, "impl", None)
        if any(base.__name__ == "AscendC8AttentionBackendImpl" for base in type(attention).__mro__):
            layer.kv_cache_torch_dtype = torch.int8
            layer.impl.is_kv_producer = False
            layer.impl.vllm_config = copy.copy(layer.impl.vllm_config)
            layer.impl.vllm_config.kv_transfer_config = None


def as_stored(parts: list[torch.Tensor], spec: Any, quant_config: Any) -> list[torch.Tensor]:
    """A layer's tensors. C8 keys and values lie head by head in a page, whatever their shape.

    Split by their shape, they would pass every checksum and still give a rank the wrong heads.
    """
    is_c8 = getattr(quant_config, "enable_c8_quant", False) and len(parts) == 2
    if not (is_c8 and all(part.dtype == torch.int8 and part.dim() == 4 for part in parts)):
        return parts
    return [part.view(len(part), spec.num_kv_heads, -1, part.shape[3]) for part in parts]
