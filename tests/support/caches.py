"""Paged caches in NumPy arrays, in any of vLLM's memory orders."""

import dataclasses

import numpy as np

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.share import DRAFTER_LAYER
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.rank.description import Layer, RankInfo, combine_ranks

# Layers, blocks, heads, tokens (N) and content, from the outermost in memory.
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


class ArrayCache:
    """`kv[layer, block, head, token]` is the logical view, whatever the order in memory.

    An order with K in it has two tensors for each layer, which count as layers in `kv`. `place`
    may give the tensors' `total_heads` and `first_head`.
    """

    def __init__(
        self,
        num_blocks,
        order="LBHNC",
        seed=0,
        layers=3,
        heads=2,
        tokens=4,
        content=8,
        first_layer=0,
        **place,
    ):
        sizes = dict(zip("LBHNC", (layers, num_blocks, heads, tokens, content), strict=True))
        if "K" in order:
            sizes, order = sizes | {"L": 2}, order.replace("L", "").replace("K", "L")
        shape = [sizes[axis] for axis in order]
        memory = np.random.default_rng(seed).integers(1 << 31, size=shape, dtype=np.int32)
        self.kv = memory.transpose([order.index(axis) for axis in "LBHNC"])
        place = {"total_heads": heads, "token_axis": 2, "row_tokens": tokens} | place
        tensors = (
            dataclasses.replace(tensor_of(f"layer.{n}", layer, head_axis=1), layer=n, **place)
            for n, layer in enumerate(self.kv, first_layer)
        )
        self.cache = Cache(tuple(tensors), num_blocks)


def layout_of(stages, tensor_parallel_size=1, **fields):
    """A worker's layout, from the cache of each pipeline stage's first rank."""
    common = Layout(
        tensor_parallel_size=tensor_parallel_size, pipeline_parallel_size=len(stages), **fields
    )
    ranks = []
    for cache in stages:
        layers = [
            Layer(t.name, t.layer, t.layer == DRAFTER_LAYER, False, "", {}, [t])
            for t in cache.tensors
        ]
        ranks += [RankInfo(common, layers, {})] * tensor_parallel_size
    return combine_ranks(ranks).layout


def tensor_of(name, array, **options):
    strides = [stride // array.itemsize for stride in array.strides]
    address = array.ctypes.data
    return CacheTensor.from_strides(
        name, 0, address, array.shape, strides, array.itemsize, **options
    )
