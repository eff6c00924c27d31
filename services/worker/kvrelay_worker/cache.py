"""Where one rank's KV lies in memory, worked out from addresses and strides."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

# For each KV cache group, a list of block ids.
Blocks = tuple[tuple[int, ...], ...]
# Rows of (address, size in bytes): the memory of an array of C's `struct iovec`.
Spans = NDArray[np.int64]


@dataclass(frozen=True)
class Axis:
    # Its place in the tensor's logical shape, which may differ from its place in memory.
    index: int
    size: int
    stride_bytes: int


@dataclass(frozen=True)
class CacheTensor:
    """One tensor of a paged cache. Its part of one block is a page."""

    name: str
    group: int
    address: int
    block_stride_bytes: int
    item_bytes: int
    # The page's axes in memory order, outermost first.
    axes: tuple[Axis, ...]

    @classmethod
    def from_strides(
        cls,
        name: str,
        group: int,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int],
        item_bytes: int,
        rows_per_block: int = 1,
    ) -> "CacheTensor":
        """Takes a tensor whose first axis counts blocks, with strides in elements.

        A kernel may split each block into `rows_per_block` rows of that axis.
        """
        sizes = (rows_per_block, *shape[1:])
        axes = [
            Axis(index, size, stride * item_bytes)
            for index, (size, stride) in enumerate(zip(sizes, strides, strict=True))
            if size > 1  # The stride of an axis of size 1 means nothing.
        ]
        axes.sort(key=lambda axis: -axis.stride_bytes)
        block_stride_bytes = strides[0] * rows_per_block * item_bytes
        return cls(name, group, address, block_stride_bytes, item_bytes, tuple(axes))

    @cached_property
    def pieces(self) -> tuple[NDArray[np.int64], int]:
        """The offsets of a page's contiguous pieces, and the size that they all have."""
        outer, size_bytes = list(self.axes), self.item_bytes
        while outer and outer[-1].stride_bytes == size_bytes:
            size_bytes *= outer.pop().size
        offsets = np.zeros(1, np.int64)
        for axis in outer:
            offsets = np.add.outer(offsets, np.arange(axis.size) * axis.stride_bytes).ravel()
        return offsets, size_bytes

    @property
    def page_bytes(self) -> int:
        offsets, size_bytes = self.pieces
        return len(offsets) * size_bytes


@dataclass(frozen=True)
class Cache:
    tensors: tuple[CacheTensor, ...]
    num_blocks: int
    # Torch's device type, such as "cpu", and the device's ordinal in this process.
    device_type: str = "cpu"
    device_index: int = 0

    def pages_digest(self) -> str:
        """Equal for two caches whose pages, read in memory order, mean the same."""
        pages = [
            (t.name, t.group, t.item_bytes, [(axis.index, axis.size) for axis in t.axes])
            for t in self.tensors
        ]
        return hashlib.sha256(repr(pages).encode()).hexdigest()

    def size_bytes(self, blocks: Blocks) -> int:
        return sum(tensor.page_bytes * len(blocks[tensor.group]) for tensor in self.tensors)

    def spans(self, blocks: Blocks) -> Spans:
        """The blocks' memory, by tensor, then block, then piece, with neighbours merged."""
        ids = [np.asarray(group, np.int64) for group in blocks]
        if any(
            len(group) and not 0 <= group.min() <= group.max() < self.num_blocks for group in ids
        ):
            raise ValueError(f"a block is outside the pool of {self.num_blocks}")
        starts, sizes = [], []
        for tensor in self.tensors:
            offsets, size_bytes = tensor.pieces
            pages = tensor.address + ids[tensor.group] * tensor.block_stride_bytes
            starts.append(np.add.outer(pages, offsets).ravel())
            sizes.append(size_bytes)
        return _merge(np.concatenate(starts), np.repeat(sizes, [len(s) for s in starts]))


def _merge(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Spans:
    if not len(starts):
        return np.empty((0, 2), np.int64)
    firsts = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + sizes[:-1]))
    return np.column_stack((starts[firsts], np.add.reduceat(sizes, firsts)))
