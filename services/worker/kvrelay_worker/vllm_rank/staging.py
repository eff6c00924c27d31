"""Moves a cache in accelerator memory to and from a socket, through page-locked host buffers.

Each transfer takes two buffers and a stream of its own. While the socket works on one buffer, the
device gathers into, or scatters from, the other. Torch's CPU device has the same interface.

A transport that reads device memory itself gets the same bytes in a buffer on the device.
"""

import contextlib
import hashlib
import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvrelay_worker.kv.cache import (
    NUM_SAMPLE_OFFSETS,
    Blocks,
    Cache,
    Fence,
    SampleOffsets,
    Sink,
    Source,
)
from kvrelay_worker.kv.share import Share
from kvrelay_worker.kv.tensor import CacheTensor

# The pool's buffers take 64 MiB in all, unless a page is larger than a buffer.
_NUM_COPY_STREAMS = 4
_BUFFER_BYTES = 8 << 20
# A transfer with a silent peer keeps its copy stream until it times out. So once none has changed
# hands for this long, a transfer makes a temporary one, whose buffers are small and pageable.
_MAX_POOL_WAIT_S = 0.25
_TEMPORARY_BUFFER_BYTES = 1 << 20
_WORD_BYTES = 4
# KV is copied as the widest of these that fits, since some torch operations refuse some 8-bit
# floats. An Ascend NPU would index 16-bit integers on its slow CPU, and not on its AI cores.
_COPY_TYPES = {_WORD_BYTES: torch.int32, 2: torch.bfloat16, 1: torch.int8}


@dataclass(frozen=True)
class _CopyStream:
    """The device stream and the two host buffers that one transfer uses."""

    stream: Any
    buffers: list[torch.Tensor]


@dataclass(frozen=True)
class _Copy:
    """Some rows of one tensor's memory, and the byte range of a buffer that holds them."""

    rows: torch.Tensor
    row_ids: torch.Tensor
    num_pages: int
    start: int
    end: int

    def gather(self, buffer: torch.Tensor) -> None:
        self._staged(buffer).copy_(self.rows.index_select(0, self.row_ids), non_blocking=True)

    def scatter(self, buffer: torch.Tensor) -> None:
        staged = self._staged(buffer).to(self.rows.device, non_blocking=True)
        self.rows.index_copy_(0, self.row_ids, staged)

    def page_sums(self, weights: torch.Tensor) -> torch.Tensor:
        """For each page, the sum of its 32-bit words times `weights`, modulo 2**64.

        The weights are odd, so any change within one word changes the sum. They are random, so
        other damage keeps it with a chance of at most 2**-32.
        """
        pages = self.rows.index_select(0, self.row_ids).view(self.num_pages, -1).view(torch.uint8)
        if missing_bytes := -pages.shape[1] % _WORD_BYTES:
            pages = torch.nn.functional.pad(pages, (0, missing_bytes))
        words = pages.view(torch.int32)
        return (words * weights[: words.shape[1]]).sum(1)

    def _staged(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.end].view(self.rows.dtype).view(-1, self.rows.shape[1])


class StagedDevice:
    """The `Device` of a cache in accelerator memory. `kv/cache.py` documents its methods."""

    def __init__(
        self,
        tensors: Sequence[CacheTensor],
        parts: Sequence[torch.Tensor],
        num_blocks: int,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> None:
        self._place = parts[0].device
        self._api = torch.get_device_module(self._place)
        self._cache = Cache(tuple(tensors), num_blocks)
        self._parts = {id(tensor): part for tensor, part in zip(tensors, parts, strict=True)}
        page_bytes = max(t.item_bytes * math.prod(axis.size for axis in t.axes) for t in tensors)
        self._buffer_bytes = max(buffer_bytes, page_bytes)
        self._temporary_buffer_bytes = max(min(buffer_bytes, _TEMPORARY_BUFFER_BYTES), page_bytes)
        self._weights = _page_weights(page_bytes // _WORD_BYTES + 1, self._place)
        self._last_taken_at = 0.0
        # None stands for a copy stream that is made when it is first needed.
        self._pool: queue.LifoQueue[_CopyStream | None] = queue.LifoQueue()
        for _ in range(_NUM_COPY_STREAMS):
            self._pool.put(None)

    def select(self) -> None:
        self._api.set_device(self._place)

    def fence(self) -> Fence:
        # A wait that spins would stall the engine's all-reduces. A CPU's events take no option.
        event = self._api.Event(**{} if self._api is torch.cpu else {"blocking": True})
        event.record()

        def wait() -> None:
            self.select()  # Or a new thread would open a context on the machine's first device.
            event.synchronize()

        return wait

    def send(self, sink: Sink, blocks: Blocks, share: Share) -> None:
        with self._copy_stream() as copy_stream:
            gathered: list[tuple[Fence, torch.Tensor]] = []

            def send_oldest() -> None:
                wait, data = gathered.pop(0)
                wait()
                sink(data.numpy())

            for number, batch in enumerate(
                self._batches(blocks, share, len(copy_stream.buffers[0]))
            ):
                buffer = copy_stream.buffers[number % 2]
                for copy in batch:
                    copy.gather(buffer)
                gathered.append((self.fence(), buffer[: batch[-1].end]))
                if len(gathered) == 2:
                    send_oldest()
            if gathered:
                send_oldest()

    def receive(self, source: Source, blocks: Blocks, share: Share) -> None:
        with self._copy_stream() as copy_stream:
            scattered = [self.fence()] * 2
            for number, batch in enumerate(
                self._batches(blocks, share, len(copy_stream.buffers[0]))
            ):
                buffer = copy_stream.buffers[number % 2]
                scattered[number % 2]()
                source(buffer[: batch[-1].end].numpy())
                for copy in batch:
                    copy.scatter(buffer)
                scattered[number % 2] = self.fence()

    def allocate(self, size_bytes: int) -> int:
        self._allocated = torch.empty(size_bytes, dtype=torch.uint8, device=self._place)
        return int(self._allocated.data_ptr())

    def pack(
        self,
        blocks: Blocks,
        share: Share,
        address: int,
        max_bytes: int,
        ship: Callable[[int], None],
    ) -> None:
        with self._copy_stream():
            buffer = self._allocated[address - self._allocated.data_ptr() :]
            for batch in self._batches(blocks, share, max_bytes):
                for copy in batch:
                    copy.gather(buffer)
                self.fence()()
                ship(batch[-1].end)

    def unpack(
        self,
        blocks: Blocks,
        share: Share,
        address: int,
        max_bytes: int,
        fetch: Callable[[int], None],
    ) -> None:
        with self._copy_stream():
            buffer = self._allocated[address - self._allocated.data_ptr() :]
            for batch in self._batches(blocks, share, max_bytes):
                fetch(batch[-1].end)
                for copy in batch:
                    copy.scatter(buffer)
                self.fence()()

    def sample(self, blocks: Blocks, share: Share, offsets: SampleOffsets) -> bytes:
        with self._copy_stream():
            places: dict[tuple[int, int, int, int], list[torch.Tensor]] = {}
            samples = []
            for number, (rows, ids) in enumerate(self._pages(blocks, share)):
                count = ids.shape[1]
                width = rows.shape[1]
                item = rows.element_size()
                key = count, width, item, number % NUM_SAMPLE_OFFSETS
                if key not in places:
                    indices = np.divmod(offsets(number, count * width * item, item) // item, width)
                    places[key] = [torch.tensor(axis, device=self._place) for axis in indices]
                if len(ids):
                    in_page, in_row = places[key]
                    samples.append(rows[ids[:, in_page], in_row].flatten().view(torch.uint8))
            return bytes(torch.cat(samples).cpu().numpy())

    def page_sums(self, blocks: Blocks, share: Share) -> bytes:
        with self._copy_stream():
            batches = self._batches(blocks, share, self._buffer_bytes)
            sums = [copy.page_sums(self._weights) for batch in batches for copy in batch]
            return bytes(torch.cat(sums).cpu().numpy())

    @contextlib.contextmanager
    def _copy_stream(self) -> Iterator[_CopyStream]:
        """Runs the enclosed copies on a stream of their own, and waits for them at the end."""
        copy_stream, is_temporary = self._take_from_pool()
        try:
            self.select()
            with torch.inference_mode():
                copy_stream = copy_stream or self._new_copy_stream(is_temporary)
                with self._api.stream(copy_stream.stream):
                    try:
                        yield copy_stream
                    finally:
                        self.fence()()  # The buffers and the blocks are about to be used again.
        finally:
            if not is_temporary:
                self._pool.put(copy_stream)

    def _take_from_pool(self) -> tuple[_CopyStream | None, bool]:
        """Returns a copy stream, or None if it has yet to be made, and whether it is temporary."""
        while True:
            wait_s = max(0, self._last_taken_at + _MAX_POOL_WAIT_S - time.monotonic())
            with contextlib.suppress(queue.Empty):
                copy_stream = self._pool.get(timeout=wait_s)
                self._last_taken_at = time.monotonic()
                return copy_stream, False
            if not wait_s:
                return None, True

    def _new_copy_stream(self, is_temporary: bool) -> _CopyStream:
        size = self._temporary_buffer_bytes if is_temporary else self._buffer_bytes
        pinned = self._place.type != "cpu" and not is_temporary
        buffers = [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned) for _ in range(2)
        ]
        return _CopyStream(self._api.Stream(), buffers)

    def _pages(self, blocks: Blocks, share: Share) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor's memory as dense rows, and for each block the ids of these heads' rows.

        On an NPU, indexing a strided view would copy the whole tensor, which the engine is writing.
        """
        ids: dict[tuple[object, ...], torch.Tensor] = {}
        for view in self._cache.views(share):
            tensor = view.tensor
            stride_bytes = tensor.block_stride_bytes
            in_page = int(np.gcd.reduce(view.offsets))
            row_bytes = math.gcd(view.piece_bytes, stride_bytes, in_page, *view.part_offsets)
            key = tensor.group, id(view.offsets), view.piece_bytes, stride_bytes, view.part_offsets
            if key not in ids:
                starts = view.starts(np.array(blocks[tensor.group], np.int64))
                rows = np.add.outer(view.offsets, np.arange(0, view.piece_bytes, row_bytes))
                row_ids = np.add.outer(starts, rows.ravel()) // row_bytes
                ids[key] = torch.tensor(row_ids, device=self._place)
            last_part = (self._cache.num_blocks - 1) * stride_bytes + max(view.part_offsets)
            end = last_part + int(view.offsets.max()) + view.piece_bytes
            part = self._parts[id(tensor)]
            memory = part.as_strided((end // part.element_size(),), (1,))
            item_bytes = math.gcd(_WORD_BYTES, tensor.address, row_bytes)
            items = memory.view(_COPY_TYPES[item_bytes])
            yield items.view(-1, row_bytes // item_bytes), ids[key]

    def _batches(self, blocks: Blocks, share: Share, buffer_bytes: int) -> Iterator[list[_Copy]]:
        """Splits a transfer into batches that each fit a buffer, in the order of `Cache.spans`."""
        batch: list[_Copy] = []
        for rows, left in self._pages(blocks, share):
            page_bytes = left.shape[1] * rows.shape[1] * rows.element_size()
            while len(left):
                used = batch[-1].end if batch else 0
                count = min(len(left), (buffer_bytes - used) // page_bytes)
                if not count or used % _WORD_BYTES:
                    yield batch
                    batch = []
                    continue
                row_ids = left[:count].flatten()
                batch.append(_Copy(rows, row_ids, count, used, used + count * page_bytes))
                left = left[count:]
        if batch:
            yield batch


def _page_weights(count: int, place: torch.device) -> torch.Tensor:
    """Odd numbers that look random, and are the same on every rank."""
    stream = hashlib.shake_128(b"kvrelay page weights").digest(8 * count)
    return torch.tensor(np.frombuffer(stream, "<i8") | 1, device=place)
