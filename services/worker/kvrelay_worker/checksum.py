"""The checksum of a read, which both ends work out from their own cache.

It follows the order of the read and not of memory, so it is equal across any two that pair.
"""

import functools
import math
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.cache import Blocks, Cache, Heads

_WORD_BYTES = 8
_STRETCH_WORDS = 1024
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
        for tensor, pages in cache.pages(blocks, part_tokens):
            offsets, size_bytes = tensor.pieces(heads)
            _add(crc, np.add.outer(pages, offsets).ravel(), size_bytes)
    else:
        _add_sample(crc, cache, blocks, heads, part_tokens, check.phase)
    return crc.value


def _add_sample(
    crc: _Crc, cache: Cache, blocks: Blocks, heads: Heads, part_tokens: int, phase: int
) -> None:
    tensors = [(pages, *tensor.pieces(heads)) for tensor, pages in cache.pages(blocks, part_tokens)]
    # A word that lies in two pieces is read in smaller items.
    item_bytes = math.gcd(_WORD_BYTES, *(size_bytes for _, _, size_bytes in tensors))
    in_page: dict[int, NDArray[np.int64]] = {}  # Tensors of one shape share their array of offsets.
    addresses = []
    for pages, offsets, size_bytes in tensors:
        if id(offsets) not in in_page:
            piece, rest = np.divmod(
                _sampled(phase, len(offsets) * size_bytes, item_bytes), size_bytes
            )
            in_page[id(offsets)] = offsets[piece] + rest
        addresses.append(np.add.outer(pages, in_page[id(offsets)]).ravel())
    _add(crc, np.concatenate(addresses), item_bytes)


def _sampled(phase: int, page_bytes: int, item_bytes: int) -> NDArray[np.int64]:
    """The offsets of the items that Check describes."""
    if not (num_words := page_bytes // _WORD_BYTES):
        return np.arange(0, page_bytes, item_bytes)
    starts = np.arange(0, num_words, _STRETCH_WORDS)
    words = np.r_[0, starts + phase % np.minimum(_STRETCH_WORDS, num_words - starts), num_words - 1]
    offsets: NDArray[np.int64] = np.add.outer(
        words * _WORD_BYTES, range(0, _WORD_BYTES, item_bytes)
    )
    return offsets.ravel()


def _add(crc: _Crc, addresses: NDArray[np.int64], size_bytes: int) -> None:
    if not len(addresses):
        return
    # An array with an item at every address, so that NumPy gathers them with no Python loop.
    first, last = int(addresses.min()), int(addresses.max())
    described = {"data": (first, True), "shape": (last - first + 1,), "strides": (1,), "version": 3}
    kind = "<u8" if size_bytes == _WORD_BYTES else f"|V{size_bytes}"
    memory = np.asarray(SimpleNamespace(__array_interface__=described | {"typestr": kind}))
    count = max(1, _BATCH_BYTES // size_bytes)
    for start in range(0, len(addresses), count):
        crc.sendall(memory[addresses[start : start + count] - first].view(np.uint8))
