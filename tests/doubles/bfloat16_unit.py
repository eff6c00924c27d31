"""Stands in for a CPU's bfloat16 instructions, without which a real model is too slow to test.

Such hardware takes bfloat16, sums in float32 and rounds to bfloat16, and so does this. vLLM loads
it in each rank for the flags in BFLOAT16.
"""

import torch
from vllm.model_executor.layers import utils


class Loaded:
    """vLLM wants a class. The import is what matters."""


def _multiply_in_float32(layer, remove_weight):
    wide = layer.weight.float()

    def linear(x, weight, bias):
        product = torch.nn.functional.linear(
            x.float(), wide, bias if bias is None else bias.float()
        )
        return product.to(x.dtype)

    layer.cpu_linear = linear


if not torch.cpu._is_avx512_bf16_supported():
    utils.dispatch_cpu_unquantized_gemm = _multiply_in_float32
