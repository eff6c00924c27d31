"""Makes vLLM on a CPU start its KV cache on a 2 MiB boundary, as vllm-ascend does.

Pass `--worker-extension-cls aligned_cache.Extension`, which imports this in each rank.
"""

import torch
from vllm.v1.worker import utils

_ALIGNMENT = 2 << 20


class _AligningTorch:
    def __getattr__(self, name):
        return getattr(torch, name)

    def zeros(self, size, *sizes, **options):
        if options.get("dtype") is not torch.int8:
            return torch.zeros(size, *sizes, **options)
        padded = torch.zeros(size + _ALIGNMENT, **options)
        return padded[-padded.data_ptr() % _ALIGNMENT :][:size]


utils.torch = _AligningTorch()


class Extension:
    pass
