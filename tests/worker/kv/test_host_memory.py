"""Copying scattered pieces of host memory."""

import ctypes
import mmap

import numpy as np
import pytest

from kvrelay_worker.kv import host_memory

SIZE_BYTES = 1 << 20


@pytest.fixture
def low_address():
    """Memory near the start of the address space, where the heap may be."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    hint, size = ctypes.c_void_p(1 << 33), ctypes.c_size_t(SIZE_BYTES)
    address = libc.mmap(hint, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
    yield address
    libc.munmap(ctypes.c_void_p(address), size)


@pytest.mark.parametrize("size_bytes", [8, 100_000, SIZE_BYTES])
def test_pieces_may_lie_at_both_ends_of_the_address_space(low_address, size_bytes):
    high = np.frombuffer(mmap.mmap(-1, SIZE_BYTES), np.uint8)
    high[:] = 2
    ctypes.memset(low_address, 1, SIZE_BYTES)
    assert high.ctypes.data - low_address > 1 << 46
    copied = bytearray()
    addresses = np.array([high.ctypes.data, low_address, high.ctypes.data])
    host_memory.gather(copied.extend, addresses, size_bytes)
    assert copied == b"\2" * size_bytes + b"\1" * size_bytes + b"\2" * size_bytes
