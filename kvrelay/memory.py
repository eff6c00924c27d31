"""How a service's process collects its garbage, and gives memory back to the system."""

import asyncio
import ctypes
import gc
import itertools

_COLLECT_INTERVAL_S = 5
_COLLECTIONS_TO_A_FULL_ONE = 120
# Only glibc has it, and only glibc needs it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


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
        # A dead worker's tables leave holes in the heap, which would otherwise stay resident.
        _malloc_trim(0)
