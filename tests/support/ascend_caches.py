"""KV caches in host memory, with the shapes, strides and sharing that vllm-ascend gives them.

They follow its allocators in 0.35.0rc1, and in 0.23 where the name says so, at two layers.
"""

from dataclasses import dataclass, replace

import numpy as np

from kvrelay_worker.kv.cache import Cache
from tests.support.caches import tensor_of

ALIGNMENT = 2 << 20
TOKENS = 128


@dataclass
class View:
    # The first axis counts a kernel's blocks, of which there are `rows` in each of vLLM's.
    array: np.ndarray
    group: int = 0
    rows: int = 1
    head_axis: int | None = None

    def block(self, number):
        return self.array[number * self.rows : (number + 1) * self.rows]


class AscendCache:
    """One rank's cache. Ranks with one seed hold the same KV, each its own heads of it."""

    def __init__(self, model, size, rank, num_blocks, seed):
        self.num_blocks, self.buffers = num_blocks, []
        self._random = np.random.default_rng([seed, size, rank])
        self.total_heads, allocate = MODELS[model]
        heads, first = max(1, self.total_heads // size), rank * self.total_heads // size
        self._first_head = first
        self.views = [view for views in allocate(self, heads) for view in views]
        for number, view in enumerate(self.views):
            shape = list(view.array.shape)
            if view.head_axis:
                shape[view.head_axis] = self.total_heads
            kv = np.random.default_rng([seed, number]).integers(127, size=shape, dtype=np.int8)
            if view.head_axis:
                kv = kv.take(range(first, first + heads), view.head_axis)
            view.array[:] = kv

    def buffer(self, bytes_per_block):
        size = self.num_blocks * bytes_per_block
        padded = np.empty(size + ALIGNMENT, np.uint8)
        self.buffers.append(padded[-padded.ctypes.data % ALIGNMENT :][:size])
        self.buffers[-1][:] = np.frombuffer(self._random.bytes(size), np.uint8)
        return self.buffers[-1]

    def planes(self, buffer, pages, rows=1, **options):
        """Dense tensors, one after another. Each of `pages` is a shape and a type."""
        for shape, kind in pages:
            array = np.ndarray((self.num_blocks * rows, *shape), kind, buffer)
            buffer = buffer[array.nbytes :]
            yield View(array, rows=rows, **options)

    def interleaved(self, buffer, pages, rows=1, **options):
        """Tensors whose pages lie side by side in each row of the buffer, before any padding."""
        table = buffer.reshape(self.num_blocks * rows, -1)
        for shape, kind in pages:
            page, table = np.split(table, [size_of((shape, kind))], axis=1)
            array = page.view(kind).reshape(-1, *shape)
            assert np.may_share_memory(array, buffer)
            yield View(array, rows=rows, **options)

    def separate(self, pages, **options):
        for page in pages:
            yield from self.planes(self.buffer(size_of(page)), [page], **options)

    def describe(self):
        tensors = (
            tensor_of(f"t{n}", v.array, rows_per_block=v.rows, head_axis=v.head_axis)
            for n, v in enumerate(self.views)
        )
        heads = {"total_heads": self.total_heads, "first_head": self._first_head}
        grouped = (
            replace(t, group=v.group, **heads) for t, v in zip(tensors, self.views, strict=True)
        )
        return Cache(tuple(grouped), self.num_blocks)


def size_of(*pages):
    return sum(int(np.prod(shape)) * np.dtype(kind).itemsize for shape, kind in pages)


def _gqa(cache, heads):
    pages = [((TOKENS, heads, 128), "i2")] * 2
    return [cache.interleaved(cache.buffer(size_of(*pages)), pages, head_axis=2) for _ in "ab"]


def _gqa_separate(cache, heads):
    return [cache.separate([((TOKENS, heads, 128), "i2")] * 4, head_axis=2)]


def _gqa_c8(cache, heads):
    pages = [((heads, 128 // 32, TOKENS, 32), "i1")] * 2
    return [cache.interleaved(cache.buffer(size_of(*pages)), pages, head_axis=1) for _ in "ab"]


_LATENT = [((TOKENS, 1, 512), "i2"), ((TOKENS, 1, 64), "i2")]
_INDEXER = [((TOKENS, 1, 128), "i2")]
# The 8-bit latent, the 16-bit rotary part and four 32-bit scales, in each token's bytes.
_LATENT_C8 = [((TOKENS, 1, 512 + 2 * 64 + 16), "i1")]
_INDEXER_C8 = [((TOKENS, 1, 128), "i1"), ((TOKENS, 1, 1), "i2")]


def _sparse_c8(cache, heads):
    indexers = (cache.planes(cache.buffer(size_of(*_INDEXER_C8)), _INDEXER_C8) for _ in "ab")
    return [cache.separate(_LATENT_C8 * 2), *indexers]


def _sparse_in_one_buffer(cache, heads):
    pages = (_LATENT + _INDEXER_C8) * 2
    return [cache.planes(cache.buffer(size_of(*pages)), pages)]


# Qwen3.5-27B on two ranks. A block has as many tokens as make its K the size of a recurrent state.
_STATE, _ROWS = [((3, 5120), "i2"), ((24, 128, 128), "i4")], 12
_ATTENTION = [((TOKENS, 2, 256), "i2")] * 2
_HYBRID_PAGE = size_of(_STATE[0]) + _ROWS * size_of(*_ATTENTION)


def _hybrid(cache, heads):
    for layer in np.split(cache.buffer(2 * _HYBRID_PAGE), 2):
        yield cache.interleaved(layer, _ATTENTION, _ROWS)
        yield cache.interleaved(layer, _STATE, group=1)


def _hybrid_in_planes(cache, heads):
    for layer in cache.buffer(_HYBRID_PAGE), cache.buffer(_HYBRID_PAGE):
        yield cache.planes(layer[cache.num_blocks * size_of(_STATE[0]) :], _ATTENTION, _ROWS)
        yield cache.planes(layer, _STATE, group=1)


# Each with the model's count of KV heads.
MODELS = {
    "GQA": (4, _gqa),
    "GQA in 0.23": (4, _gqa_separate),
    "GQA, C8": (4, _gqa_c8),
    "MLA": (1, lambda cache, heads: [cache.separate(_LATENT * 2)]),
    "sparse": (1, lambda cache, heads: [cache.separate((_LATENT + _INDEXER) * 2)]),
    "sparse, C8": (1, _sparse_c8),
    "sparse, in one buffer": (1, _sparse_in_one_buffer),
    "hybrid": (1, _hybrid),
    "hybrid in 0.23": (1, _hybrid_in_planes),
}
