"""A rank's staging buffer, and the copies between its slots and the cache.

llm_datadist copies only whole rows of aligned, dense tensors. Any other read is packed into a slot
at its source, pulled into a slot at its reader, and unpacked there, without leaving NPU memory.
"""

import contextlib
import ctypes
import queue
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kvrelay.errors import SetupError
from kvrelay_worker.kv.cache import Blocks, Cache, paired
from kvrelay_worker.kv.share import Share

# Both ends of a read must agree on these. See datadist.proto.
MODEL_ID = 1000
ROW_BYTES = 64 << 10
SLOT_BYTES = 16 << 20
_SLOTS_PER_POOL = 4
MAX_BUFFER_BYTES = 2 * _SLOTS_PER_POOL * SLOT_BYTES
ALIGNMENT_BYTES = 2 << 20


@dataclass
class Slot:
    """The piece of the staging buffer that one read uses."""

    address: int
    first_row: int
    # A read that could not be stopped may still write to it, so it is never used again.
    is_lost: bool = False


class Pool:
    """The slots that are free."""

    def __init__(self, slots: list[Slot]) -> None:
        self._free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)

    @contextlib.contextmanager
    def take(self, timeout_s: float, otherwise: Exception) -> Iterator[Slot]:
        """Yields a slot, or raises `otherwise` if none becomes free in time."""
        try:
            slot = self._free.get(timeout=timeout_s)
        except queue.Empty:
            raise otherwise from None
        try:
            yield slot
        finally:
            if not slot.is_lost:
                self._free.put(slot)


class Slots:
    """The staging buffer: a pool of slots for this rank's pulls, and one for its readers'."""

    def __init__(self, cache: Cache, serves_blocks: bool) -> None:
        for tensor in cache.tensors:
            offsets, piece_bytes = tensor.pieces()
            if len(offsets) * piece_bytes > SLOT_BYTES:
                raise SetupError(f"a block of {tensor.name} is over 16 MiB; lower --block-size")
        self._cache = cache
        size_bytes = MAX_BUFFER_BYTES if serves_blocks else MAX_BUFFER_BYTES // 2
        if cache.device:
            start = cache.device.allocate(size_bytes + ALIGNMENT_BYTES)
        else:
            self._memory = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8)
            start = self._memory.ctypes.data
        self.address = start + -start % ALIGNMENT_BYTES
        self.num_rows = size_bytes // ROW_BYTES
        slots = [
            Slot(self.address + at, at // ROW_BYTES) for at in range(0, size_bytes, SLOT_BYTES)
        ]
        # With one pool, two ranks that pull from each other could each wait for the other's slots.
        self.pulling = Pool(slots[:_SLOTS_PER_POOL])
        self.serving = Pool(slots[_SLOTS_PER_POOL:])

    def pack(
        self,
        slot: Slot,
        blocks: Blocks,
        share: Share,
        ship: Callable[[int], None],
    ) -> None:
        """See `Device.pack`."""
        if self._cache.device:
            self._cache.device.pack(blocks, share, slot.address, SLOT_BYTES, ship)
            return
        for size_bytes, copies in self._host_parts(slot, blocks, share):
            for in_cache, in_slot, count in copies:
                ctypes.memmove(in_slot, in_cache, count)
            ship(size_bytes)

    def unpack(
        self,
        slot: Slot,
        blocks: Blocks,
        share: Share,
        fetch: Callable[[int], None],
    ) -> None:
        """See `Device.unpack`."""
        if self._cache.device:
            self._cache.device.unpack(blocks, share, slot.address, SLOT_BYTES, fetch)
            return
        for size_bytes, copies in self._host_parts(slot, blocks, share):
            fetch(size_bytes)
            for in_cache, in_slot, count in copies:
                ctypes.memmove(in_cache, in_slot, count)

    def _host_parts(
        self, slot: Slot, blocks: Blocks, share: Share
    ) -> Iterator[tuple[int, list[list[int]]]]:
        """Each part's size, and its copies as (address in the cache, in the slot, size)."""
        spans = self._cache.spans(blocks, share)
        if not (total_bytes := int(spans[:, 1].sum())):
            return
        spans, stream = paired(spans, np.array([[0, total_bytes]]), SLOT_BYTES)
        parts, offsets = np.divmod(stream[:, 0], SLOT_BYTES)
        copies = np.column_stack((spans[:, 0], slot.address + offsets, spans[:, 1]))
        for part in range(parts[-1] + 1):
            own = copies[parts == part]
            yield int(own[:, 2].sum()), own.tolist()
