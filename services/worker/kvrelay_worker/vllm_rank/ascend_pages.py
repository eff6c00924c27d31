"""vllm-ascend's 8-bit cache for grouped attention, which it calls C8."""

from typing import Any

import torch


def as_stored(parts: list[torch.Tensor], spec: Any, quant_config: Any) -> list[torch.Tensor]:
    """Views a layer's tensors in their true shape. C8 lies head by head, whatever it claims.

    Split by the claimed shape, they would pass every checksum and still give a rank the wrong
    heads.
    """
    is_c8 = getattr(quant_config, "enable_c8_quant", False) and len(parts) == 2
    if not (is_c8 and all(part.dtype == torch.int8 and part.dim() == 4 for part in parts)):
        return parts
    return [part.view(len(part), spec.num_kv_heads, -1, part.shape[3]) for part in parts]
