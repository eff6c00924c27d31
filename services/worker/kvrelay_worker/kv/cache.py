"""Where one rank's KV lies in memory, worked out from addresses and strides."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# For each KV cache group, a list of block ids.
Blocks = tuple[tuple[int, ...], ...]
# Ranges of memory as rows of (address, size in bytes), laid out like C's `struct iovec` array.
Spans = NDArray[np.int64]
Bytes = NDArray[np.uint8]
# Takes the next part of a read's bytes.
Sink = Callable[[Bytes], object]
# Fills a buffer with the next part of a read's bytes.
Source = Callable[[Bytes], object]
# (tensor number, page bytes, item bytes) -> the byte offsets in a page that a checksum samples.
SampleOffsets = Callable[[int, int, int], NDArray[np.int64]]
# A checksum samples successive tensors at this many different offsets, as some may be unused.
NUM_SAMPLE_OFFSETS = 4


@dataclass(frozen=True)
class WithoutDrafter:
    """These heads of the model's own tensors, and nothing of its drafter's."""

    heads: range | None


# What a read takes of each block: a range of KV heads, numbered within one rank, or None for all.
Heads = range | WithoutDrafter | None


@dataclass(frozen=True)
class Axis:
    """One dimension of a page."""

    # The axis's index in the tensor's shape, which may differ from its order in memory.
    index: int
    size: int
    stride_bytes: int


@dataclass(frozen=True)
class CacheTensor:
    """One tensor of a paged KV cache. A page is the part of this tensor that one block holds."""

    name: str
    group: int
    address: int
    block_stride_bytes: int
    item_bytes: int
    # The page's axes in memory order, outermost first.
    axes: tuple[Axis, ...]
    # The logical index of the axis that counts heads. None: pages cannot be split by head.
    head_axis: int | None = None
    # The index of the axis that counts tokens. None unless the backend's packing is known.
    token_axis: int | None = None
    # Every tensor-parallel rank holds the same bytes, so a read of any heads takes whole pages.
    is_replicated: bool = False
    # It belongs to the drafter of speculative decoding.
    is_drafters: bool = False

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
        head_axis: int | None = None,
    ) -> "CacheTensor":
        """Describes a tensor whose first axis counts blocks, with strides in elements.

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
        return cls(name, group, address, block_stride_bytes, item_bytes, tuple(axes), head_axis)

    @property
    def num_heads(self) -> int:
        return next((axis.size for axis in self.axes if axis.index == self.head_axis), 1)

    def cut(self, part_tokens: int) -> tuple["CacheTensor", int, int]:
        """Cuts each page by tokens. Returns the first part, the count of parts and their stride."""
        (axis,) = (axis for axis in self.axes if axis.index == self.token_axis)
        if axis.size % part_tokens:
            raise ValueError(f"a block of {axis.size} tokens has no parts of {part_tokens}")
        axes = tuple(replace(a, size=part_tokens) if a is axis else a for a in self.axes)
        return replace(self, axes=axes), axis.size // part_tokens, part_tokens * axis.stride_bytes

    def is_in(self, heads: Heads) -> bool:
        """Whether a read of these heads takes this tensor."""
        return not (self.is_drafters and isinstance(heads, WithoutDrafter))

    def pieces(self, heads: Heads = None) -> tuple[NDArray[np.int64], int]:
        """The offsets of the contiguous pieces in a page, and the size that they all have."""
        if isinstance(heads, WithoutDrafter):
            heads = heads.heads
        if self.is_replicated:
            heads = None
        if heads is not None and (self.head_axis is None or heads.stop > self.num_heads):
            raise ValueError(f"{self.name} has no heads {heads.start} to {heads.stop - 1}")
        return _pieces(self.axes, self.item_bytes, self.head_axis, heads)


@cache
def _pieces(
    axes: tuple[Axis, ...], item_bytes: int, head_axis: int | None, heads: range | None
) -> tuple[NDArray[np.int64], int]:
    outer = []
    size_bytes = item_bytes
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        if heads is not None and axis.index == head_axis:
            offsets += heads.start * axis.stride_bytes
            axis = replace(axis, size=len(heads))
        if axis.size > 1:
            outer.append(axis)
    while outer and outer[-1].stride_bytes == size_bytes:
        size_bytes *= outer.pop().size
    for axis in outer:
        offsets = np.add.outer(offsets, np.arange(axis.size) * axis.stride_bytes).ravel()
    return offsets, size_bytes


class Device(Protocol):
    """A cache in accelerator memory, which the host reaches only through staging buffers."""

    def select(self) -> None:
        """Makes this the calling thread's current device."""

    def fence(self) -> Callable[[], None]:
        """See `Transport.fence`."""

    def send(self, sink: Sink, blocks: Blocks, heads: Heads) -> None:
        """Gives `sink` the blocks' bytes, in the order of `Cache.spans`."""

    def receive(self, source: Source, blocks: Blocks, heads: Heads) -> None:
        """Fills the blocks with what a peer's `send` sent. No write outlasts the call."""

    def allocate(self, size_bytes: int) -> int:
        """Sets aside the device memory for `pack` and `unpack`, once. Returns its address."""

    def pack(
        self,
        blocks: Blocks,
        heads: Heads,
        address: int,
        max_bytes: int,
        ship: Callable[[int], None],
    ) -> None:
        """Puts the bytes of `send` at the address, part by part. `ship` gets each part's size."""

    def unpack(
        self,
        blocks: Blocks,
        heads: Heads,
        address: int,
        max_bytes: int,
        fetch: Callable[[int], None],
    ) -> None:
        """Fills the blocks from a peer's `pack`. `fetch` must bring each part to the address."""

    def sample(self, blocks: Blocks, heads: Heads, offsets: SampleOffsets) -> bytes:
        """The items at these offsets in each page of the blocks, in the order of `send`."""

    def page_sums(self, blocks: Blocks, heads: Heads) -> bytes:
        """A hash of each page of the blocks, computed on the device, in the order of `send`."""


@dataclass(frozen=True)
class Cache:
    """One rank's KV cache, as the addresses and strides of its tensors."""

    tensors: tuple[CacheTensor, ...]
    num_blocks: int
    # Torch's device type, such as "cpu", and the device's ordinal in this process.
    device_type: str = "cpu"
    device_index: int = 0
    # None for host memory.
    device: Device | None = None
    # The same memory as `tensors`, with a token axis. Empty if the backend's packing is unknown.
    by_token: tuple[CacheTensor, ...] = ()

    def pages_digest(self, heads: Heads = None) -> str:
        """A digest of the pages' layout, equal for two caches that store each head alike."""
        pages = []
        for t in (t for t in self.by_token or self.tensors if t.is_in(heads)):
            # The token axis gives True and not its size, so that block sizes may differ.
            axes = [
                (a.index, a.index == t.token_axis or a.size)
                for a in t.axes
                if a.index != t.head_axis
            ]
            pages.append((t.name, t.group, t.item_bytes, axes))
        return hashlib.sha256(repr(pages).encode()).hexdigest()

    def head_position(self) -> int:
        """The head axis's place in a page's memory order, from 1. 0 if there is no such axis."""
        first = next((t for t in self.tensors if not t.is_replicated), self.tensors[0])
        return next((n for n, axis in enumerate(first.axes, 1) if axis.index == first.head_axis), 0)

    def parts_per_block(self, part_tokens: int) -> int:
        """Into how many parts of `part_tokens` a block is cut. 1 if `part_tokens` is 0."""
        return self._cuts(part_tokens)[0][1]

    def size_bytes(self, blocks: Blocks, heads: Heads = None, part_tokens: int = 0) -> int:
        pages = (
            (t.pieces(heads), len(blocks[t.group])) for t, _, _ in self._cuts(part_tokens, heads)
        )
        return sum(len(offsets) * size_bytes * count for (offsets, size_bytes), count in pages)

    def check(self, blocks: Blocks, part_tokens: int = 0) -> None:
        """Raises ValueError if a block id is outside the pool."""
        limit = self.num_blocks * self.parts_per_block(part_tokens)
        if any(group and not 0 <= min(group) <= max(group) < limit for group in blocks):
            raise ValueError(f"a block is outside the pool of {self.num_blocks}")

    def spans(self, blocks: Blocks, heads: Heads = None, part_tokens: int = 0) -> Spans:
        """The blocks' memory, by tensor, then block, then piece, with neighbours merged.

        With `part_tokens`, each id names a part of a block, with that many tokens in it.
        """
        starts = []
        sizes = []
        for tensor, pages in self.pages(blocks, heads, part_tokens):
            offsets, size_bytes = tensor.pieces(heads)
            starts.append(np.add.outer(pages, offsets).ravel())
            sizes.append(size_bytes)
        return _merge(np.concatenate(starts), np.repeat(sizes, [len(s) for s in starts]))

    def pages(
        self, blocks: Blocks, heads: Heads, part_tokens: int
    ) -> Iterator[tuple[CacheTensor, NDArray[np.int64]]]:
        """Each tensor, with the addresses of its pages in these blocks."""
        self.check(blocks, part_tokens)
        parts = self.parts_per_block(part_tokens)
        places = [np.divmod(np.asarray(group, np.int64), parts) for group in blocks]
        for tensor, _, part_stride_bytes in self._cuts(part_tokens, heads):
            block, part = places[tensor.group]
            yield (
                tensor,
                tensor.address + block * tensor.block_stride_bytes + part * part_stride_bytes,
            )

    def _cuts(self, part_tokens: int, heads: Heads = None) -> list[tuple[CacheTensor, int, int]]:
        """`CacheTensor.cut` of each tensor that the read takes. With no parts, whole pages."""
        if not part_tokens:
            return [(tensor, 1, 0) for tensor in self.tensors if tensor.is_in(heads)]
        if not self.by_token:
            raise ValueError("these pages cannot be split by token")
        return [tensor.cut(part_tokens) for tensor in self.by_token if tensor.is_in(heads)]

    def extents(self) -> list[tuple[int, int]]:
        """The first address and the size of each stretch of memory that the tensors lie in."""
        ends: dict[int, int] = {}
        start = -1
        for tensor in sorted(self.tensors, key=lambda tensor: tensor.address):
            offsets, size_bytes = tensor.pieces()
            last_page = tensor.address + (self.num_blocks - 1) * tensor.block_stride_bytes
            if tensor.address >= ends.get(start, 0):
                start = tensor.address
            ends[start] = max(ends.get(start, 0), last_page + int(offsets.max()) + size_bytes)
        return [(start, end - start) for start, end in ends.items()]


def paired(source: Spans, destination: Spans, max_bytes: int) -> tuple[Spans, Spans]:
    """Cuts two lists of spans with equal totals, so that their rows match in size one by one."""
    ends = [np.cumsum(spans[:, 1]) for spans in (source, destination)]
    cuts = np.unique(np.concatenate([*ends, np.arange(0, ends[0][-1], max_bytes)]))
    starts = cuts[:-1]
    sizes = np.diff(cuts)

    def cut(spans: Spans, span_ends: NDArray[np.int64]) -> Spans:
        rows = np.searchsorted(span_ends, starts, side="right")
        return np.column_stack((spans[rows].sum(axis=1) - (span_ends[rows] - starts), sizes))

    return cut(source, ends[0]), cut(destination, ends[1])


def _merge(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Spans:
    """Makes spans of these pieces, joining each to the one before if they touch."""
    if not len(starts):
        return np.empty((0, 2), np.int64)
    firsts = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + sizes[:-1]))
    return np.column_stack((starts[firsts], np.add.reduceat(sizes, firsts)))
