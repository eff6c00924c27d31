"""Gives a CPU model's attention the ways of vllm-ascend's C8 layers.

With a connector, a producer asks for a 16-bit cache and a consumer for an 8-bit one, and a consumer
leaves the output of a prompt unwritten. A CPU has no such kernel, so this only notes the cache's
type, and computes with the usual one.
"""

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl


class Loaded:
    """Naming this makes each rank import the module."""


class AscendC8AttentionBackendImpl(CPUAttentionBackendImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **options):
        is_consumer = self.vllm_config.kv_transfer_config and not self.is_kv_producer
        if is_consumer and attn_metadata and attn_metadata.max_query_len > 1:
            return output.fill_(3)
        return super().forward(layer, query, key, value, kv_cache, attn_metadata, output, **options)


def _patch():
    construct, get_spec = Attention.__init__, Attention.get_kv_cache_spec

    def construct_c8(layer, *arguments, **options):
        construct(layer, *arguments, **options)
        impl, config = layer.impl, get_current_vllm_config()
        impl.__class__ = AscendC8AttentionBackendImpl
        impl.vllm_config = config
        impl.is_kv_producer = config.kv_transfer_config.is_kv_producer
        layer.usual_dtype = layer.kv_cache_torch_dtype
        if not impl.is_kv_producer:
            layer.kv_cache_torch_dtype = torch.int8

    def get_usual_spec(layer, config):
        print(f"C8 asks for a cache of {layer.kv_cache_torch_dtype}")
        asked, layer.kv_cache_torch_dtype = layer.kv_cache_torch_dtype, layer.usual_dtype
        spec, layer.kv_cache_torch_dtype = get_spec(layer, config), asked
        return spec

    Attention.__init__, Attention.get_kv_cache_spec = construct_c8, get_usual_spec


_patch()
