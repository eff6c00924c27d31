"""Lets vLLM's CPU kernel for linear attention run one token of one request under speculation.

vLLM hands it a column of a table. With one row, torch calls that contiguous, and the kernel does
not. vLLM loads this in each rank for --worker-extension-cls.
"""

import torch
from vllm import _custom_ops

_update = _custom_ops.fused_sigmoid_gating_delta_rule_update_cpu


class Loaded:
    """vLLM wants a class. The import is what matters."""


def _update_with_own_indices(*, initial_state_indices, **others):
    indices = initial_state_indices.clone(memory_format=torch.contiguous_format)
    return _update(initial_state_indices=indices, **others)


_custom_ops.fused_sigmoid_gating_delta_rule_update_cpu = _update_with_own_indices
