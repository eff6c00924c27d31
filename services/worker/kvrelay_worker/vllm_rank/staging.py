"""Moves a cache in accelerator memory to and from a socket, through page-locked host buffers.

Each transfer takes two buffers and a stream of its own. While the socket works on one buffer, the
device gathers into, or scatters from, the other. Torch's CPU device has the same interface.
"""

import contextlib
import math
import queue
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvrelay_worker.kv.cache import TURNS, Blocks, CacheTensor, Heads, SampleOffsets, Sink

# A lane is one transfer's stream and two buffers. All lanes take 64 MiB, unless a page is larger
# than a buffer.
_LANES = 4
_BUFFER_BYTES = 8 << 20
# KV is copied as integers, since some torch operations refuse some 8-bit floats.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class _Lane:
    stream: Any
    buffers: list[torch.Tensor]


@dataclass(frozen=True)
class _Copy:
    """Some blocks of one tensor, and the byte range of a host buffer that holds them."""

    pages: torch.Tensor
    block_ids: torch.Tensor
    start: int
    end: int

    def staged(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.start : self.end].view(self.pages.dtype).view(-1, *self.pages.shape[1:])


class StagedDevice:
    def __init__(
        self,
        tensors: Sequence[CacheTensor],
        parts: Sequence[torch.Tensor],
        num_blocks: int,
        buffer_bytes: int = _BUFFER_BYTES,
    ) -> None:
        self._place = parts[0].device
        self._api = torch.get_device_module(self._place)
        self._tensors = list(zip(tensors, parts, strict=True))
        self._num_blocks = num_blocks
        page_bytes = (t.item_bytes * math.prod(axis.size for axis in t.axes) for t in tensors)
        self._buffer_bytes = max(buffer_bytes, *page_bytes)
        # A lane is made when it is first needed. With none free, a transfer waits its turn.
        self._lanes: queue.LifoQueue[_Lane | None] = queue.LifoQueue()
        for _ in range(_LANES):
            self._lanes.put(None)

    def fence(self) -> Callable[[], None]:
        event = self._api.Event()
        event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def send(self, connection: Sink, blocks: Blocks, heads: Heads) -> None:
        with self._lane() as lane:
            gathered: list[tuple[Callable[[], None], torch.Tensor]] = []

            def send_oldest() -> None:
                wait, data = gathered.pop(0)
                wait()
                connection.sendall(data.numpy(), socket.MSG_NOSIGNAL)

            for number, batch in enumerate(self._batches(blocks, heads)):
                buffer = lane.buffers[number % 2]
                for copy in batch:
                    pages = copy.pages.index_select(0, copy.block_ids)
                    copy.staged(buffer).copy_(pages, non_blocking=True)
                gathered.append((self.fence(), buffer[: batch[-1].end]))
                if len(gathered) == 2:
                    send_oldest()
            if gathered:
                send_oldest()

    def receive(self, connection: socket.socket, blocks: Blocks, heads: Heads) -> None:
        with self._lane() as lane:
            scattered = [self.fence()] * 2
            for number, batch in enumerate(self._batches(blocks, heads)):
                buffer = lane.buffers[number % 2]
                scattered[number % 2]()
                _receive_into(connection, memoryview(buffer[: batch[-1].end].numpy()))
                for copy in batch:
                    pages = copy.staged(buffer).to(self._place, non_blocking=True)
                    copy.pages.index_copy_(0, copy.block_ids, pages)
                scattered[number % 2] = self.fence()

    def sample(self, blocks: Blocks, heads: Heads, offsets: SampleOffsets) -> bytes:
        with self._lane():
            places: dict[tuple[Any, int, int], list[torch.Tensor]] = {}
            samples = []
            for number, (pages, block_ids) in enumerate(self._pages(blocks, heads)):
                shape, item, _ = key = pages.shape[1:], pages.element_size(), number % TURNS
                if key not in places:
                    indices = np.unravel_index(
                        offsets(number, math.prod(shape) * item, item) // item, shape
                    )
                    places[key] = [torch.tensor(axis, device=self._place) for axis in indices]
                if len(block_ids):
                    items = pages[(block_ids[:, None], *places[key])]
                    samples.append(items.contiguous().flatten().view(torch.uint8))
            return bytes(torch.cat(samples).cpu().numpy())

    @contextlib.contextmanager
    def _lane(self) -> Iterator[_Lane]:
        lane = self._lanes.get()
        try:
            self._api.set_device(self._place)
            with torch.inference_mode():
                lane = lane or _Lane(self._api.Stream(), [self._new_buffer(), self._new_buffer()])
                with self._api.stream(lane.stream):
                    try:
                        yield lane
                    finally:
                        self.fence()()  # The buffers and the blocks are about to be used again.
        finally:
            self._lanes.put(lane)

    def _new_buffer(self) -> torch.Tensor:
        pinned = self._place.type != "cpu"
        return torch.empty(self._buffer_bytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _pages(self, blocks: Blocks, heads: Heads) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor in memory order and with only these heads, and the ids of its blocks."""
        ids = [torch.tensor(group, dtype=torch.int64, device=self._place) for group in blocks]
        for tensor, part in self._tensors:
            pages = _in_memory_order(tensor, part, self._num_blocks)
            for place, axis in enumerate(tensor.axes, 1):
                if heads is not None and axis.index == tensor.head_axis:
                    pages = pages.narrow(place, heads.start, len(heads))
            yield pages, ids[tensor.group]

    def _batches(self, blocks: Blocks, heads: Heads) -> Iterator[list[_Copy]]:
        """Splits a transfer into batches that each fit a buffer, in the order of `Cache.spans`."""
        batch: list[_Copy] = []
        for pages, left in self._pages(blocks, heads):
            page_bytes = math.prod(pages.shape[1:]) * pages.element_size()
            while len(left):
                used = batch[-1].end if batch else 0
                count = min(len(left), (self._buffer_bytes - used) // page_bytes)
                if not count or used % pages.element_size():
                    yield batch
                    batch = []
                    continue
                batch.append(_Copy(pages, left[:count], used, used + count * page_bytes))
                left = left[count:]
        if batch:
            yield batch


def _in_memory_order(tensor: CacheTensor, part: torch.Tensor, num_blocks: int) -> torch.Tensor:
    sizes = [num_blocks, *(axis.size for axis in tensor.axes)]
    strides = [tensor.block_stride_bytes, *(axis.stride_bytes for axis in tensor.axes)]
    integers = part.view(_INTEGERS[tensor.item_bytes])
    return integers.as_strided(sizes, [stride // tensor.item_bytes for stride in strides])


def _receive_into(connection: socket.socket, view: memoryview) -> None:
    while view:
        count = connection.recv_into(view, flags=socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("the peer closed the connection")
        view = view[count:]
