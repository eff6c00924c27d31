"""A large copy, which two threads share."""

import os
import threading
import time

import numpy as np
import pytest

from kvrelay_worker.transports import process_memory

SIZE_BYTES = 32 << 20


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


@pytest.fixture
def source():
    return np.frombuffer(os.urandom(SIZE_BYTES), np.uint8)


def spans_of(*arrays):
    return np.array([(array.ctypes.data, array.nbytes) for array in arrays], np.int64)


def test_large_copies_are_whole_and_keep_their_helper(source, monkeypatch):
    threads, read_rows = set(), process_memory._read_rows

    def spy(*arguments):
        threads.add(threading.current_thread())
        read_rows(*arguments)

    monkeypatch.setattr(process_memory, "_read_rows", spy)
    copy = np.zeros_like(source)
    process_memory.read_process(os.getpid(), spans_of(source), spans_of(copy[:5], copy[5:]))
    assert np.array_equal(copy, source)
    assert [thread.is_alive() for thread in threads] == [True, True]


@pytest.mark.parametrize("bad_half", [0, 1])
def test_failed_copy_raises_only_once_its_other_half_is_written(source, monkeypatch, bad_half):
    caller, read_rows = threading.current_thread(), process_memory._read_rows

    def with_a_slow_helper(*arguments):
        time.sleep(0 if threading.current_thread() is caller else 0.2)
        read_rows(*arguments)

    monkeypatch.setattr(process_memory, "_read_rows", with_a_slow_helper)
    copy = np.zeros_like(source)
    spans = spans_of(*np.split(source, 2))
    spans[bad_half, 0] = 0
    with pytest.raises(OSError, match="Bad address"):
        process_memory.read_process(os.getpid(), spans, spans_of(copy))
    assert np.array_equal(np.split(copy, 2)[1 - bad_half], np.split(source, 2)[1 - bad_half])
