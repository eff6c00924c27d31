"""What expert parallelism needs and vLLM's CPU build lacks: two collectives, and a map of experts.

vLLM loads this in each rank for --worker-extension-cls.
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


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


def _apply_own_experts(self, *, topk_ids, topk_weights, expert_map, **others):
    """The kernel takes every id for a local one, and so would read beyond this rank's weights."""
    local = expert_map[topk_ids.long()]
    ids, weights = local.clamp(min=0).to(topk_ids.dtype), topk_weights * (local >= 0)
    _apply(self, topk_ids=ids, topk_weights=weights, expert_map=None, **others)


CPUUnquantizedExperts.apply = _apply_own_experts
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
