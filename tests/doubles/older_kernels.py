"""Lets vLLM 0.36 call 0.32's CPU kernel for Mamba, which takes two arguments fewer.

vLLM loads one --worker-extension-cls in each rank, so this brings the others that its tests need.
"""

import torch
from vllm import _cpu_ops

import tests.doubles.slow_steps
import tests.support.encoder_log  # noqa: F401


class Loaded:
    """vLLM wants a class. The import is what matters."""


def _scan(*arguments):
    *older, chunk_states, _chunk_ends = arguments
    assert chunk_states is None, "the older kernel gives only each sequence's last state"
    torch.ops._C.mamba_chunk_scan_fwd_cpu(*older)


_cpu_ops.mamba_chunk_scan_fwd_cpu = _scan
