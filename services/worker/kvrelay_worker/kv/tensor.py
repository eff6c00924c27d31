"""Where the pages of one tensor of a KV cache lie in memory, from its address and strides."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kvrelay_worker.kv.share import WHOLE, Share

# The index of the axis that counts a block's rows. A kernel may keep a block as several of its own.
_ROWS = 0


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
    # The page's axes: its rows, and then the others in memory order, outermost first.
    axes: tuple[Axis, ...]
    # The index of the axis that counts heads. None if there is no such axis.
    head_axis: int | None = None
    # Its heads over all tensor-parallel ranks, and this rank's first. It has one head if every
    # rank holds the same bytes, and 0 if its pages cannot be split by head.
    total_heads: int = 0
    first_head: int = 0
    # The tokens in one row. 0 if a block cannot be cut.
    row_tokens: int = 0
    # The index of the axis that counts them. None unless the backend's packing is known.
    token_axis: int | None = None
    layer: int = 0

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
        """Describes a tensor whose first axis counts rows, with strides in elements."""
        sizes = (rows_per_block, *shape[1:])
        axes = [
            Axis(index, size, stride * item_bytes)
            for index, (size, stride) in enumerate(zip(sizes, strides, strict=True))
            if size > 1  # The stride of an axis of size 1 means nothing.
        ]
        axes.sort(key=lambda axis: (axis.index != _ROWS, -axis.stride_bytes))
        block_stride_bytes = strides[0] * rows_per_block * item_bytes
        return cls(name, group, address, block_stride_bytes, item_bytes, tuple(axes), head_axis)

    @property
    def head_position(self) -> int:
        """The head axis's place in a row's memory order, from 1. 0 if the rank has one head."""
        indices = [axis.index for axis in self.axes if axis.index != _ROWS]
        return indices.index(self.head_axis) + 1 if self.head_axis in indices else 0

    def page_text(self) -> str:
        """Its layout as text, less what a plan can bridge: the counts of heads, rows and tokens."""
        left_out = self.head_axis, _ROWS if self.row_tokens else None
        axes = [
            (axis.index, "tokens" if axis.index == self.token_axis else axis.size)
            for axis in self.axes
            if axis.index not in left_out
        ]
        return repr((self.name, self.group, self.item_bytes, self.total_heads, axes))

    def is_in(self, share: Share) -> bool:
        """Whether a read takes any of it. Raises ValueError if it asks for heads of none."""
        if share.stretch and not self.total_heads:
            raise ValueError(f"{self.name} cannot be split by head")
        has_heads = not share.stretch or bool(share.stretch.heads(self.total_heads))
        return self.layer in share.layers and has_heads

    def pieces(self, share: Share = WHOLE) -> tuple[NDArray[np.int64], int]:
        """The offsets of the contiguous pieces in a page or a part, and the size of each."""
        axes = self.axes
        if part_tokens := share.part_tokens_of(self.group):
            axes = tuple(
                replace(axis, size=part_tokens) if axis.index == self.token_axis else axis
                for axis in axes
                if axis.index != _ROWS
            )
        return _pieces(axes, self.item_bytes, self.head_axis, self._own_heads(share))

    def part_offsets(self, share: Share) -> tuple[int, ...]:
        """Where each part begins in a page. Raises ValueError if it has no such parts."""
        if not (part_tokens := share.part_tokens_of(self.group)):
            return (0,)
        count, left_over = divmod(self.row_tokens, part_tokens)
        if left_over or not count or (count > 1 and self.token_axis is None):
            raise ValueError(f"{self.name} has no parts of {part_tokens} tokens")
        rows = self._axis(_ROWS)
        part_bytes = part_tokens * self._axis(self.token_axis).stride_bytes
        return tuple(
            row * rows.stride_bytes + part * part_bytes
            for row in range(rows.size)
            for part in range(count)
        )

    def _own_heads(self, share: Share) -> range | None:
        """Those that the read takes, numbered within this rank. Raises ValueError."""
        if not share.stretch:
            return None
        heads = share.stretch.heads(self.total_heads)
        own = range(heads.start - self.first_head, heads.stop - self.first_head)
        if not 0 <= own.start < own.stop <= self._axis(self.head_axis).size:
            raise ValueError(f"{self.name} has no heads {heads.start} to {heads.stop - 1}")
        return own

    def _axis(self, index: int | None) -> Axis:
        return next((axis for axis in self.axes if axis.index == index), Axis(0, 1, 0))


@functools.lru_cache(maxsize=1024)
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
