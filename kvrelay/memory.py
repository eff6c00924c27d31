"""How a service's process collects its garbage, and gives memory back to the system."""

import asyncio
import ctypes
import gc
import itertools
import platform

_COLLECT_INTERVAL_S = 5
_COLLECTIONS_TO_A_FULL_ONE = 120
_libc = ctypes.CDLL(None)
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# A buffer that outgrows this leaves its old pages behind, which no request is charged for.
_MMAP_BYTES = 16 << 20


def reuse_freed_pages() -> None:
    """Has a large request's copies reuse the last one's pages, since new ones cost more to get.

    Up to 32 MiB then stay at the heap's end.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_BYTES)


def collect_in_larger_batches() -> None:
    """Spares the collector from walking requests that are only under way.

    Those of one batch are more than its default of 700 objects. A full collection, which frees
    the cycles of long requests, is due as soon as by default.
    """
    gc.set_threshold(10_000, 1, 1)


async def collect_by_the_clock() -> None:
    """Paces the collector by the clock, for a process whose requests leave no cycles.

    By default it runs every few requests, and walks a large fleet's prefix memory. A high
    threshold alone would keep failed gRPC calls, which are cycles of few objects and large buffers.
    """
    gc.freeze()
    gc.set_threshold(50_000)
    for count in itertools.count(1):
        await asyncio.sleep(_COLLECT_INTERVAL_S)
        # A lost worker's stream is old by the time that it is garbage.
        gc.collect(generation=1 if count % _COLLECTIONS_TO_A_FULL_ONE else 2)
        if _IS_GLIBC:
            # The holes that a dead worker's tables leave in the heap would stay resident.
            _libc.malloc_trim(0)
