"""A stand-in for `torch.cuda` whose work is asynchronous, over memory that is really the host's.

Work on the model's stream is done only when the test says so, and a copy on any other stream only
when something waits for it. Each thread begins on device 0, and the cache is on another. What a
real device would punish goes in `misuses`.
"""

import contextlib
import threading
from collections import deque

import torch

from kvrelay_worker.vllm_rank import staging


class _Thread(threading.local):
    is_selected = False
    stream = None


class AsyncDevice:
    def __init__(self, monkeypatch):
        """The calling thread is the model's."""
        self.misuses = []
        self._model_thread, self._model_stream = threading.current_thread(), deque()
        self._thread = _Thread()
        self._thread.is_selected = True
        monkeypatch.setattr(torch, "get_device_module", lambda place: self)
        for name in "gather", "scatter":
            monkeypatch.setattr(staging._Copy, name, self._queued(getattr(staging._Copy, name)))

    def queue(self, work):
        self._check("work")
        stream = self._thread.stream
        (self._model_stream if stream is None else stream).append(work)

    def finish_steps(self):
        _run(self._model_stream)

    def set_device(self, place):
        self._thread.is_selected = True

    def Stream(self):
        self._check("a stream")
        return deque()

    @contextlib.contextmanager
    def stream(self, stream):
        self._thread.stream = stream
        try:
            yield
        finally:
            self._thread.stream = None

    def Event(self, blocking=False):
        if not blocking:
            self.misuses.append("a wait that spins")
        return _Event(self)

    def _queued(self, function):
        return lambda *arguments: self.queue(lambda: function(*arguments))

    def _check(self, what):
        if not self._thread.is_selected:
            self.misuses.append(f"{what} on device 0")


class _Event:
    def __init__(self, device):
        self._device, self._has_passed = device, threading.Event()

    def record(self):
        self._stream = self._device._thread.stream
        self._device.queue(self._has_passed.set)

    def synchronize(self):
        self._device._check("a wait")
        if threading.current_thread() is self._device._model_thread:
            self._device.misuses.append("the model's thread waited")
            self._device.finish_steps()
        while self._stream and not self._has_passed.is_set():
            self._stream.popleft()()
        assert self._has_passed.wait(10)


def _run(stream):
    while stream:
        stream.popleft()()
