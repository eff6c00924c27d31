"""Where one rank's KV lies in memory, and which bytes of it a read takes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvrelay_worker.kv.share import WHOLE, Share
from kvrelay_worker.kv.tensor import CacheTensor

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
# Waits, on any thread, until the device has done the work that was queued before it was made.
Fence = Callable[[], None]
_SHARES_KEPT = 64


def no_wait() -> None:
    """The fence of work that is done."""


@dataclass(frozen=True, eq=False)
class View:
    """What a read takes of each page of one tensor."""

    tensor: CacheTensor
    # Tensors of one shape share this array, of the pieces' offsets in a page or a part.
    offsets: NDArray[np.int64]
    piece_bytes: int
    part_offsets: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return len(self.offsets) * self.piece_bytes

    def starts(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """The offsets of these blocks or parts from the tensor's address."""
        if len(self.part_offsets) == 1:
            return ids * self.tensor.block_stride_bytes
        block, part = np.divmod(ids, len(self.part_offsets))
        starts: NDArray[np.int64] = np.take(self.part_offsets, part)
        starts += block * self.tensor.block_stride_bytes
        return starts


class Device(Protocol):
    """A cache in accelerator memory, which the host reaches only through staging buffers."""

    def select(self) -> None:
        """Makes this the calling thread's current device."""

    def fence(self) -> Fence:
        """See `Cache.fence`."""

    def send(self, sink: Sink, blocks: Blocks, share: Share) -> None:
        """Gives `sink` the blocks' bytes, in the order of `Cache.spans`."""

    def receive(self, source: Source, blocks: Blocks, share: Share) -> None:
        """Fills the blocks with what a peer's `send` sent. No write outlasts the call."""

    def allocate(self, size_bytes: int) -> int:
        """Sets aside the device memory for `pack` and `unpack`, once. Returns its address."""

    def pack(
        self,
        blocks: Blocks,
        share: Share,
        address: int,
        max_bytes: int,
        ship: Callable[[int], None],
    ) -> None:
        """Puts the bytes of `send` at the address, part by part. `ship` gets each part's size."""

    def unpack(
        self,
        blocks: Blocks,
        share: Share,
        address: int,
        max_bytes: int,
        fetch: Callable[[int], None],
    ) -> None:
        """Fills the blocks from a peer's `pack`. `fetch` must bring each part to the address."""

    def sample(self, blocks: Blocks, share: Share, offsets: SampleOffsets) -> bytes:
        """The items at these offsets in each page of the blocks, in the order of `send`."""

    def page_sums(self, blocks: Blocks, share: Share) -> bytes:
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
    # The same memory as it is packed, if that is not as `tensors` say. A read of parts uses this.
    as_packed: tuple[CacheTensor, ...] = ()

    def fence(self) -> Fence:
        """For the work that this thread has queued so far. A CPU's is done as its call returns."""
        return self.device.fence() if self.device else no_wait

    @functools.cached_property
    def views(self) -> Callable[[Share], list[View]]:
        """Gives each tensor that a read takes. It raises ValueError if there is no such share."""

        @functools.lru_cache(_SHARES_KEPT)
        def views(share: Share) -> list[View]:
            tensors = (share.part_tokens and self.as_packed) or self.tensors
            return [
                View(t, *t.pieces(share), t.part_offsets(share)) for t in tensors if t.is_in(share)
            ]

        return views

    def parts_per_block(self, share: Share) -> dict[int, int]:
        """For each group that a read takes, into how many parts its blocks are cut."""
        return {view.tensor.group: len(view.part_offsets) for view in self.views(share)}

    def size_bytes(self, blocks: Blocks, share: Share = WHOLE) -> int:
        return sum(view.size_bytes * len(blocks[view.tensor.group]) for view in self.views(share))

    def check(self, blocks: Blocks, share: Share = WHOLE) -> None:
        """Raises ValueError if a block id is outside the pool."""
        for group, parts in self.parts_per_block(share).items():
            ids = blocks[group]
            if ids and not 0 <= min(ids) <= max(ids) < self.num_blocks * parts:
                raise ValueError(f"a block is outside the pool of {self.num_blocks}")

    def spans(self, blocks: Blocks, share: Share = WHOLE) -> Spans:
        """The blocks' memory, by tensor, then block, then piece, with neighbours merged."""
        starts = []
        sizes = []
        for view, pages in self.pages(blocks, share):
            starts.append(np.add.outer(pages, view.offsets).ravel())
            sizes.append(view.piece_bytes)
        return _merge(np.concatenate(starts), np.repeat(sizes, [len(s) for s in starts]))

    def pages(self, blocks: Blocks, share: Share) -> Iterator[tuple[View, NDArray[np.int64]]]:
        """Each tensor that the read takes, with the addresses of its pages in these blocks."""
        self.check(blocks, share)
        ids = [np.asarray(group, np.int64) for group in blocks]
        for view in self.views(share):
            yield view, view.tensor.address + view.starts(ids[view.tensor.group])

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
    if np.array_equal(source[:, 1], destination[:, 1]) and source[:, 1].max() <= max_bytes:
        return source, destination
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
