"""The checksum of a read, which both ends work out from their own cache.

It takes the bytes in the order of the read, not of memory, so any two workers that pair agree.
"""

import functools
import math
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.cache import TURNS, Blocks, Cache, Heads

_WORD_BYTES = 8
_STRETCH_WORDS = 4096
_BATCH_BYTES = 1 << 20


class _Crc:
    value = 0

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        self.value = zlib.crc32(data, self.value)


def checksum(cache: Cache, blocks: Blocks, heads: Heads, part_tokens: int, check: Check) -> int:
    crc = _Crc()
    if cache.device and check.full:
        cache.device.send(crc, blocks, heads)
    elif cache.device:
        crc.sendall(cache.device.sample(blocks, heads, functools.partial(_sampled, check.phase)))
    elif check.full:
        for tensor, pages in cache.pages(blocks, heads, part_tokens):
            offsets, size_bytes = tensor.pieces(heads)
            _add(crc, np.add.outer(pages, offsets).ravel(), size_bytes)
    else:
        _add_sample(crc, cache, blocks, heads, part_tokens, check.phase)
    return crc.value


def _add_sample(
    crc: _Crc, cache: Cache, blocks: Blocks, heads: Heads, part_tokens: int, phase: int
) -> None:
    tensors = [
        (pages, *tensor.pieces(heads)) for tensor, pages in cache.pages(blocks, heads, part_tokens)
    ]
    # A word that lies in two pieces is read in smaller items.
    item_bytes = math.gcd(_WORD_BYTES, *(size_bytes for _, _, size_bytes in tensors))
    # Tensors of one shape share their array of offsets.
    in_page: dict[tuple[int, int], NDArray[np.int64]] = {}
    addresses = []
    for number, (pages, offsets, size_bytes) in enumerate(tensors):
        if (key := (id(offsets), number % TURNS)) not in in_page:
            sampled = _sampled(phase, number, len(offsets) * size_bytes, item_bytes)
            in_page[key] = offsets[sampled // size_bytes] + sampled % size_bytes
        addresses.append((pages[:, None] + in_page[key]).ravel())
    _add(crc, np.concatenate(addresses), item_bytes)


def _sampled(phase: int, tensor: int, page_bytes: int, item_bytes: int) -> NDArray[np.int64]:
    """The byte offsets to sample in one page, by the rule of Check in tcp.proto."""
    num_words, offsets = page_bytes // _WORD_BYTES, list[int]()
    for start in range(0, num_words, _STRETCH_WORDS):
        length = min(_STRETCH_WORDS, num_words - start)
        word = start + (phase + tensor % TURNS * (length // TURNS + 1)) % length
        offsets += range(word * _WORD_BYTES, (word + 1) * _WORD_BYTES, item_bytes)
    return np.array(offsets or range(0, page_bytes, item_bytes), np.int64)


def _add(crc: _Crc, addresses: NDArray[np.int64], size_bytes: int) -> None:
    if not len(addresses):
        return
    # An array with an item at every address, so that NumPy gathers them with no Python loop.
    first = int(addresses.min())
    places, stride, kind = addresses - first, 1, f"|V{size_bytes}"
    if size_bytes == _WORD_BYTES and not np.bitwise_or.reduce(addresses) % _WORD_BYTES:
        places, stride, kind = places >> 3, _WORD_BYTES, "<u8"  # Lets the CPU overlap loads.
    shape = (int(places.max()) + 1,)
    described = {"data": (first, True), "shape": shape, "strides": (stride,), "typestr": kind}
    memory = np.asarray(SimpleNamespace(__array_interface__=described | {"version": 3}))
    count = max(1, _BATCH_BYTES // size_bytes)
    for start in range(0, len(places), count):
        crc.sendall(memory[places[start : start + count]].view(np.uint8))
