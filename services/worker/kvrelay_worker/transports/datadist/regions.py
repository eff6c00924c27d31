"""Describes a KV cache as the regions of memory that llm_datadist can register. No I/O.

The library knows only tensors with one row for each block, and copies whole rows. Told that two
strided views of one buffer are two tensors, it would copy the wrong bytes with no error. So
tensors that share rows become one region, which is registered once, as bytes.
"""

import hashlib
from dataclasses import dataclass

from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.tensor import CacheTensor
from kvrelay_worker.transports.datadist.slots import ALIGNMENT_BYTES, MAX_BUFFER_BYTES

# The library's limits, less what the staging buffer takes of them.
_MAX_ADDRESSES = 240 - 1
_MAX_DEVICE_BYTES = (50 << 30) - MAX_BUFFER_BYTES


class Unfit(Exception):
    """The library cannot register this cache."""


@dataclass(frozen=True)
class RegionSet:
    """Regions of one cache group and one row size, which the library registers as one cache."""

    group: int
    row_bytes: int
    addresses: tuple[int, ...]


@dataclass(frozen=True)
class Regions:
    """A whole cache, as the library registers it. Empty if it cannot be registered."""

    sets: tuple[RegionSet, ...] = ()
    # Equal for two caches whose rows can be copied to each other. Empty with no sets.
    digest: str = ""


def find_regions(cache: Cache) -> Regions:
    """Groups a cache's tensors into regions. Raises Unfit, naming the tensor or the limit."""
    firsts = _first_of_row(cache)
    sets: dict[tuple[int, int], list[int]] = {}
    # In the cache's order, since the order of addresses differs from one process to the next.
    for first in dict.fromkeys(firsts[tensor] for tensor in cache.tensors):
        if first.address % ALIGNMENT_BYTES:
            raise Unfit(f"{first.name} does not start on a 2 MiB boundary")
        sets.setdefault((first.group, first.block_stride_bytes), []).append(first.address)
    regions = tuple(RegionSet(*key, tuple(addresses)) for key, addresses in sets.items())
    count = sum(len(r.addresses) for r in regions)
    if count > _MAX_ADDRESSES:
        raise Unfit(f"it has {count} separate tensors, and llm_datadist takes {_MAX_ADDRESSES}")
    size_bytes = sum(len(r.addresses) * r.row_bytes for r in regions) * cache.num_blocks
    if cache.device_type != "cpu" and size_bytes > _MAX_DEVICE_BYTES:
        raise Unfit("it is over llm_datadist's limit of 50 GB; see --kv-cache-memory-bytes")
    rows = [
        (
            t.name,
            firsts[t].name,
            t.address - firsts[t].address,
            t.block_stride_bytes,
            t.axes,
            t.page_text(),
        )
        for t in cache.tensors
    ]
    return Regions(regions, hashlib.sha256(repr(rows).encode()).hexdigest())


def _first_of_row(cache: Cache) -> dict[CacheTensor, CacheTensor]:
    """Maps each tensor to the first tensor of its region."""
    firsts = {}
    first = None
    for tensor in sorted(cache.tensors, key=lambda tensor: tensor.address):
        if (
            first is None
            or tensor.address >= first.address + first.block_stride_bytes * cache.num_blocks
        ):
            first = tensor
        offsets, piece_bytes = tensor.pieces()
        end = tensor.address + int(offsets.max()) + piece_bytes
        if first is tensor and end > first.address + first.block_stride_bytes:
            raise Unfit(f"a block of {tensor.name} is not one run of memory")
        if end > first.address + first.block_stride_bytes or (
            (tensor.group, tensor.block_stride_bytes) != (first.group, first.block_stride_bytes)
        ):
            raise Unfit(f"{tensor.name} and {first.name} share a buffer, but not block by block")
        firsts[tensor] = first
    return firsts
