"""Numbers every piece of two caches for NIXL, once, so that a read needs only numbers. No I/O.

NIXL takes a list of rows, each of which stands for the same piece of every block of a pool.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvrelay.v1.tcp_pb2 import Pages
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.share import Share
from kvrelay_worker.transports.base import PullError, Unusable

Indices = NDArray[np.int32]
# A read's progress shows only as each batch ends.
BATCH_BYTES = 64 << 20
_MAX_ROWS = 1 << 22
_MAX_INDEX = (1 << 31) - 1


def pages_of(cache: Cache, share: Share) -> list[Pages]:
    return [
        Pages(
            address=view.tensor.address,
            block_stride_bytes=view.tensor.block_stride_bytes,
            part_offsets=view.part_offsets,
            offsets=view.offsets.tolist(),
            piece_bytes=view.piece_bytes,
            num_blocks=cache.num_blocks,
        )
        for view in cache.views(share)
    ]


@dataclass(frozen=True)
class _Kind:
    """Tensors whose pieces are numbered alike, but for each one's first number."""

    group: int
    num_pieces: int
    piece_bytes: int


class _Side:
    """One cache's rows, and the numbers that NIXL gives their pieces."""

    def __init__(self, tensors: Sequence[Pages], kinds: Sequence[_Kind], device_index: int) -> None:
        self._num_blocks = tensors[0].num_blocks
        self._firsts: dict[_Kind, list[int]] = defaultdict(list)
        self._num_parts: dict[_Kind, int] = {}
        rows = []
        num_rows = 0
        for pages, kind in zip(tensors, kinds, strict=True):
            self._firsts[kind].append(num_rows * self._num_blocks)
            self._num_parts[kind] = len(pages.part_offsets)
            num_rows += len(pages.part_offsets) * kind.num_pieces
            if num_rows > min(_MAX_ROWS, _MAX_INDEX // self._num_blocks):
                raise Unusable("the caches have too many pieces for NIXL to number")
            pieces = np.add.outer(pages.offsets, range(0, pages.piece_bytes, kind.piece_bytes))
            starts = np.add.outer(pages.part_offsets, pieces.ravel()).ravel()
            fields = kind.piece_bytes, device_index, pages.block_stride_bytes, self._num_blocks
            rows.append(np.tile(np.array([pages.address, *fields], np.uint64), (len(starts), 1)))
            rows[-1][:, 0] += starts.astype(np.uint64)
        # Each has an address, a size, a device, a stride and a count.
        self.rows = np.concatenate(rows)

    def indices(self, kind: _Kind, ids: Sequence[int]) -> Indices:
        """By tensor, then block, then piece. NIXL joins neighbours that touch."""
        block, part = np.divmod(np.array(ids, np.int32), self._num_parts[kind])
        rows = np.add.outer(part * kind.num_pieces, np.arange(kind.num_pieces, dtype=np.int32))
        in_tensor = (rows * self._num_blocks + block[:, None]).ravel()
        indices: Indices = np.add.outer(np.array(self._firsts[kind], np.int32), in_tensor)
        return indices.ravel()


class Numbering:
    """For one share of one source. Its pieces have the same sizes on both sides."""

    def __init__(
        self, cache: Cache, share: Share, theirs: Sequence[Pages], their_device_index: int
    ) -> None:
        """Raises PullError."""
        views = cache.views(share)
        sizes = [len(pages.offsets) * pages.piece_bytes for pages in theirs]
        is_whole = all(pages.part_offsets and pages.num_blocks for pages in theirs)
        if not is_whole or sizes != [view.size_bytes for view in views]:
            raise PullError("the source's pages do not match this rank's")
        kinds = []
        for view, pages in zip(views, theirs, strict=True):
            piece_bytes = math.gcd(view.piece_bytes, pages.piece_bytes)
            kinds.append(_Kind(view.tensor.group, view.size_bytes // piece_bytes, piece_bytes))
        self._kinds = dict.fromkeys(kinds)
        self.ours = _Side(pages_of(cache, share), kinds, cache.device_index)
        self.theirs = _Side(theirs, kinds, their_device_index)

    def batches(self, plan: Plan) -> Iterator[tuple[Indices, Indices]]:
        """The plan's pieces in this cache and in the source's, a batch at a time."""
        for kind in self._kinds:
            ours = self.ours.indices(kind, plan.destination[kind.group])
            theirs = self.theirs.indices(kind, plan.source[kind.group])
            count = max(1, BATCH_BYTES // kind.piece_bytes)
            for first in range(0, len(ours), count):
                yield ours[first : first + count], theirs[first : first + count]
