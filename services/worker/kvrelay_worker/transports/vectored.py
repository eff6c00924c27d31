"""Scatter and gather on a socket or between processes, straight from an array of spans.

Python's own `sendmsg` wants an object for each piece. Here the kernel gets the array itself, a
thousand pieces a call, with the GIL released.
"""

import ctypes
import errno
import mmap
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kvrelay_worker.kv.cache import Spans, paired

_IOV_MAX = os.sysconf("SC_IOV_MAX")
# A copy of this size or more is split between two threads, as one cannot fill the memory bus.
_SHARED_COPY_BYTES = 16 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


class _MessageHeader(ctypes.Structure):
    """Linux's `struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint32),
        ("iov", ctypes.c_void_p),
        ("iov_length", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
for _function in _libc.sendmsg, _libc.recvmsg:
    _function.argtypes = (ctypes.c_int, ctypes.POINTER(_MessageHeader), ctypes.c_int)
    _function.restype = ctypes.c_ssize_t
_libc.process_vm_readv.argtypes = (
    ctypes.c_int,
    *(ctypes.c_void_p, ctypes.c_ulong) * 2,
    ctypes.c_ulong,
)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def set_timeouts(connection: socket.socket, *, send_s: float, receive_s: float) -> None:
    """Sets the kernel's socket timeouts, as Python's do not apply to calls from C. 0 is none."""
    connection.settimeout(None)
    for option, seconds in (socket.SO_SNDTIMEO, send_s), (socket.SO_RCVTIMEO, receive_s):
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, option, timeval)


def send_spans(connection: socket.socket, spans: Spans) -> None:
    _move(_libc.sendmsg, connection, spans, socket.MSG_NOSIGNAL)


def receive_spans(connection: socket.socket, spans: Spans) -> None:
    _move(_libc.recvmsg, connection, spans, socket.MSG_WAITALL)


def read_process(pid: int, source: Spans, destination: Spans) -> None:
    """Copies from another process's memory into this one's."""
    # One process_vm_readv call moves at most 2 GiB, so the rows are kept small.
    source, destination = paired(source, destination, max_bytes=1 << 20)
    if source[:, 1].sum() < _SHARED_COPY_BYTES or len(os.sched_getaffinity(0)) < 2:
        _read_rows(pid, source, destination)
        return
    half = len(source) // 2
    with ThreadPoolExecutor(1, "kvrelay-copy") as helper:
        other_half = helper.submit(_read_rows, pid, source[half:], destination[half:])
        _read_rows(pid, source[:half], destination[:half])
    other_half.result()


def use_huge_pages(address: int, size_bytes: int) -> None:
    """Asks for huge pages, as the kernel locks memory page by page to copy it. It may refuse."""
    skipped = -address % mmap.PAGESIZE
    for advice in _MADV_HUGEPAGE, _MADV_COLLAPSE:
        _libc.madvise(address + skipped, max(0, size_bytes - skipped), advice)


def _read_rows(pid: int, source: Spans, destination: Spans) -> None:
    for row in range(0, len(source), _IOV_MAX):
        theirs, ours = source[row : row + _IOV_MAX], destination[row : row + _IOV_MAX]
        count = _libc.process_vm_readv(
            pid, ours.ctypes.data, len(ours), theirs.ctypes.data, len(ours), 0
        )
        if count != ours[:, 1].sum():
            number = ctypes.get_errno() if count < 0 else errno.EFAULT
            raise OSError(number, os.strerror(number))


def _move(call: Any, connection: socket.socket, spans: Spans, flags: int) -> None:
    spans = np.array(spans, np.int64, order="C")  # A copy: a short transfer trims one row.
    ends = np.cumsum(spans[:, 1])
    row, moved = 0, 0
    while row < len(spans):
        rows = spans[row : row + _IOV_MAX]
        header = _MessageHeader(iov=rows.ctypes.data, iov_length=len(rows))
        count = call(connection.fileno(), header, flags)
        if count == 0:
            raise ConnectionError("the peer closed the connection")
        if count < 0:
            number = ctypes.get_errno()
            if number == errno.EINTR:
                continue
            raise OSError(number, os.strerror(number))
        moved += count
        row = int(np.searchsorted(ends, moved, side="right"))
        if row < len(spans):
            left = ends[row] - moved
            spans[row] = spans[row, 0] + spans[row, 1] - left, left
