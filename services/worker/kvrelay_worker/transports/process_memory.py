"""Copies from another process's memory, straight from one array of spans to another.

The kernel gets the arrays themselves, a thousand pieces a call, with the GIL released.
"""

import ctypes
import errno
import mmap
import os
from concurrent.futures import ThreadPoolExecutor, wait

from kvrelay_worker.kv.cache import Spans, paired

_IOV_MAX = os.sysconf("SC_IOV_MAX")
# A copy of this size or more is split between two threads, as one cannot fill the memory bus.
_SHARED_COPY_BYTES = 16 << 20
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25

# Its threads start when they are first needed. Starting one for each copy would add a millisecond.
_helpers = ThreadPoolExecutor(thread_name_prefix="kvrelay-copy")
_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.argtypes = (
    ctypes.c_int,
    *(ctypes.c_void_p, ctypes.c_ulong) * 2,
    ctypes.c_ulong,
)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def read_process(pid: int, source: Spans, destination: Spans) -> None:
    """Copies from another process's memory into this one's."""
    # One process_vm_readv call moves at most 2 GiB, so the rows are kept small.
    source, destination = paired(source, destination, max_bytes=1 << 20)
    if source[:, 1].sum() < _SHARED_COPY_BYTES or len(os.sched_getaffinity(0)) < 2:
        _read_rows(pid, source, destination)
        return
    half = len(source) // 2
    other_half = _helpers.submit(_read_rows, pid, source[half:], destination[half:])
    try:
        _read_rows(pid, source[:half], destination[:half])
    finally:
        wait([other_half])  # After an error, the blocks go to other requests.
    other_half.result()


def use_huge_pages(address: int, size_bytes: int) -> None:
    """Asks for huge pages, as the kernel locks memory page by page to copy it. It may refuse."""
    skipped = -address % mmap.PAGESIZE
    for advice in _MADV_HUGEPAGE, _MADV_COLLAPSE:
        _libc.madvise(address + skipped, max(0, size_bytes - skipped), advice)


def _read_rows(pid: int, source: Spans, destination: Spans) -> None:
    for row in range(0, len(source), _IOV_MAX):
        theirs = source[row : row + _IOV_MAX]
        ours = destination[row : row + _IOV_MAX]
        count = _libc.process_vm_readv(
            pid, ours.ctypes.data, len(ours), theirs.ctypes.data, len(ours), 0
        )
        if count != ours[:, 1].sum():
            number = ctypes.get_errno() if count < 0 else errno.EFAULT
            raise OSError(number, os.strerror(number))
