"""Paged caches in NumPy arrays, in any of vLLM's memory orders."""

import dataclasses

import numpy as np

from kvrelay_worker.kv.cache import Cache, CacheTensor

# Layers, blocks, heads, tokens (N) and content, from the outermost in memory.
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


class ArrayCache:
    """`kv[layer, block, head, token]` is the logical view, whatever the order in memory.

    An order with K in it has two tensors for each layer, which count as layers in `kv`.
    """

    def __init__(self, num_blocks, order="LBHNC", seed=0, layers=3, heads=2, tokens=4, content=8):
        sizes = dict(zip("LBHNC", (layers, num_blocks, heads, tokens, content), strict=True))
        if "K" in order:
            sizes, order = sizes | {"L": 2}, order.replace("L", "").replace("K", "L")
        shape = [sizes[axis] for axis in order]
        memory = np.random.default_rng(seed).integers(1 << 31, size=shape, dtype=np.int32)
        self.kv = memory.transpose([order.index(axis) for axis in "LBHNC"])
        tensors = [tensor_of(f"layer.{n}", layer, head_axis=1) for n, layer in enumerate(self.kv)]
        by_token = tuple(dataclasses.replace(tensor, token_axis=2) for tensor in tensors)
        self.cache = Cache(tuple(tensors), num_blocks, by_token=by_token)


def tensor_of(name, array, **options):
    strides = [stride // array.itemsize for stride in array.strides]
    address = array.ctypes.data
    return CacheTensor.from_strides(
        name, 0, address, array.shape, strides, array.itemsize, **options
    )
