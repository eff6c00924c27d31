"""What a rank says of its cache, from which `rank/description.py` makes the worker's Layout."""

from collections import defaultdict

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.rank.description import Layer
from kvrelay_worker.vllm_groups import Keeps, cache_groups, handoff_block_sizes
from kvrelay_worker.vllm_model import is_drafters, layer_number, speculative_method, tokens_left_out
from kvrelay_worker.vllm_rank import packing
from kvrelay_worker.vllm_rank.meaning import settings_meaning, spec_meaning


def describe_layout(
    cache: Cache, config: VllmConfig, cache_config: KVCacheConfig
) -> tuple[Layout, list[Layer]]:
    """The fields of the layout that every pipeline stage has alike, and this stage's layers."""
    model = config.model_config
    kv_dtype = config.cache_config.cache_dtype
    parallel = config.parallel_config
    groups = cache_groups(config, cache_config)
    block_sizes = handoff_block_sizes(groups)
    left_out = tokens_left_out(config, groups)
    layout = Layout(
        block_size=next(filter(None, block_sizes), groups[0].block_size),
        group_block_sizes=block_sizes,
        tensor_parallel_size=parallel.tensor_parallel_size,
        pipeline_parallel_size=parallel.pipeline_parallel_size,
        kv_dtype=str(model.dtype if kv_dtype == "auto" else kv_dtype).removeprefix("torch."),
        page_format=packing.engine_format(config, cache.device_type),
        stops_short=left_out > 0,
        more_left_out=max(0, left_out - 1),
        speculative_method=speculative_method(config),
        meaning=settings_meaning(config, groups),
    )
    if parallel.decode_context_parallel_size > 1:
        layout.context_parallel_size = parallel.decode_context_parallel_size
        layout.context_run_tokens = parallel.cp_kv_cache_interleave_size
    tensors: dict[str, list[CacheTensor]] = defaultdict(list)
    for tensor in cache.tensors:
        tensors[tensor.name.rpartition(".")[0]].append(tensor)
    layers = [
        Layer(
            name,
            layer_number(name),
            is_drafters(config, name),
            group.keeps is Keeps.RECURRENT_STATE,
            packing.backend_of(config, name),
            spec_meaning(spec, config, is_split=all(t.total_heads for t in tensors[name])),
            tensors[name],
        )
        for group in groups
        for name, spec in group.specs.items()
    ]
    return layout, layers
