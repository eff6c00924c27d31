"""Copies the scattered pieces of a cache in host memory to and from dense buffers.

NumPy does each batch in one call and without the GIL, however small its pieces are.
"""

import itertools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay_worker.kv.cache import Blocks, Cache, Sink, Source
from kvrelay_worker.kv.share import Share

# Larger batches fall out of the core's own cache, and smaller ones take the GIL more often.
_BATCH_BYTES = 1 << 20
# A piece of this size is worth a call of its own, which saves copying it.
_IN_PLACE_BYTES = 128 << 10
_WORD_BYTES = 8

Addresses = NDArray[np.int64]


def send(cache: Cache, sink: Sink, blocks: Blocks, share: Share) -> None:
    """Gives `sink` the blocks' bytes, as `Device.send` does."""
    for addresses, size_bytes in _pieces(cache, blocks, share):
        gather(sink, addresses, size_bytes)


def receive(cache: Cache, source: Source, blocks: Blocks, share: Share) -> None:
    """Fills the blocks from `source`, as `Device.receive` does."""
    for addresses, size_bytes in _pieces(cache, blocks, share):
        for memory, places in _batches(addresses, size_bytes):
            if isinstance(places, slice):
                source(memory[places].view(np.uint8))
            else:
                batch = np.empty(len(places), memory.dtype)
                source(batch.view(np.uint8))
                memory[places] = batch


def gather(sink: Sink, addresses: Addresses, size_bytes: int) -> None:
    """Gives `sink` that many bytes from each address, in order."""
    for memory, places in _batches(addresses, size_bytes):
        sink(memory[places].view(np.uint8))


def _pieces(cache: Cache, blocks: Blocks, share: Share) -> Iterator[tuple[Addresses, int]]:
    """The blocks' pieces in the order of `Cache.spans`, as runs of pieces of one size."""
    tensors = cache.pages(blocks, share)
    for size_bytes, run in itertools.groupby(tensors, key=lambda tensor: tensor[0].piece_bytes):
        addresses = [np.add.outer(pages, view.offsets).ravel() for view, pages in run]
        yield np.concatenate(addresses), size_bytes


def _batches(
    addresses: Addresses, size_bytes: int
) -> Iterator[tuple[NDArray[Any], Addresses | slice]]:
    """An array that has an item of that size at each address, with each batch's indices in it."""
    if not len(addresses):
        return
    first = int(addresses.min())
    places = addresses - first
    if (int(places.max()) + 1) * size_bytes > sys.maxsize:
        # NumPy refuses an array of that size. The heap and mapped memory can be this far apart.
        for half in np.array_split(addresses, 2):
            yield from _batches(half, size_bytes)
        return
    stride = 1
    kind = f"|V{size_bytes}"
    if size_bytes == _WORD_BYTES and not np.bitwise_or.reduce(addresses) % _WORD_BYTES:
        # Lets the CPU overlap loads.
        places = places >> 3
        stride = _WORD_BYTES
        kind = "<u8"
    shape = (int(places.max()) + 1,)
    described = {"data": (first, False), "shape": shape, "strides": (stride,), "typestr": kind}
    memory = np.asarray(SimpleNamespace(__array_interface__=described | {"version": 3}))
    if size_bytes >= _IN_PLACE_BYTES:
        yield from ((memory, slice(place, place + 1)) for place in places.tolist())
    else:
        count = _BATCH_BYTES // size_bytes
        yield from ((memory, places[at : at + count]) for at in range(0, len(places), count))
