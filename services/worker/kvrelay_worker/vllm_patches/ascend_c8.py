"""Undoes what vllm-ascend does to its 8-bit attention, C8, when an engine has a connector."""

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
