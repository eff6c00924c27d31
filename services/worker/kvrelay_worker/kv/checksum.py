"""The checksum of a read, which both ends work out from their own cache.

It takes the bytes in the order of the read, not of memory, so any two workers that pair agree.
"""

import functools
import math
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv import host_memory
from kvrelay_worker.kv.cache import NUM_SAMPLE_OFFSETS, Blocks, Cache, Sink
from kvrelay_worker.kv.share import Share

_WORD_BYTES = 8
_STRETCH_WORDS = 4096


def checksum(cache: Cache, blocks: Blocks, share: Share, check: Check) -> int:
    """A hash of the blocks' bytes: of all of them, or of the sample that `check` asks for."""
    hashed: Any = xxhash.xxh3_64()
    if cache.device and check.full:
        hashed.update(cache.device.page_sums(blocks, share))
    elif cache.device:
        hashed.update(cache.device.sample(blocks, share, functools.partial(_sampled, check.phase)))
    elif check.full:
        host_memory.send(cache, hashed.update, blocks, share)
    else:
        _add_sample(hashed.update, cache, blocks, share, check.phase)
    return int(hashed.intdigest())


def _add_sample(sink: Sink, cache: Cache, blocks: Blocks, share: Share, phase: int) -> None:
    tensors = [
        (pages, view.offsets, view.piece_bytes) for view, pages in cache.pages(blocks, share)
    ]
    # A word that lies in two pieces is read in smaller items.
    item_bytes = math.gcd(_WORD_BYTES, *(size_bytes for _, _, size_bytes in tensors))
    # Tensors of one shape share their array of offsets.
    in_page: dict[tuple[int, int], NDArray[np.int64]] = {}
    addresses = []
    for number, (pages, offsets, size_bytes) in enumerate(tensors):
        key = id(offsets), number % NUM_SAMPLE_OFFSETS
        if key not in in_page:
            sampled = _sampled(phase, number, len(offsets) * size_bytes, item_bytes)
            in_page[key] = offsets[sampled // size_bytes] + sampled % size_bytes
        addresses.append((pages[:, None] + in_page[key]).ravel())
    host_memory.gather(sink, np.concatenate(addresses), item_bytes)


def _sampled(phase: int, tensor: int, page_bytes: int, item_bytes: int) -> NDArray[np.int64]:
    """The byte offsets to sample in one page, by the rule of Check in tcp.proto."""
    num_words = page_bytes // _WORD_BYTES
    offsets = list[int]()
    for start in range(0, num_words, _STRETCH_WORDS):
        length = min(_STRETCH_WORDS, num_words - start)
        word = (
            start
            + (phase + tensor % NUM_SAMPLE_OFFSETS * (length // NUM_SAMPLE_OFFSETS + 1)) % length
        )
        offsets += range(word * _WORD_BYTES, (word + 1) * _WORD_BYTES, item_bytes)
    return np.array(offsets or range(0, page_bytes, item_bytes), np.int64)
