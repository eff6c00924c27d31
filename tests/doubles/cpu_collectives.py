"""The two collectives that expert parallelism needs, and vLLM's CPU build lacks.

vLLM loads this in each rank for --worker-extension-cls.
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Loaded:
    """vLLM wants a class. The import is what matters."""


def _all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [_all_gatherv(self, tensor, dim, sizes) for tensor in tensors]
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, tensors, group=self.cpu_group)
    return torch.cat(parts, dim)


def _reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = tensor.float().clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    parts = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
    return parts[self.rank_in_group].to(tensor.dtype)


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
