"""A slow network link, for a Meddler's `pace`."""

import threading
import time
from collections import defaultdict

# What an idle link lets through at once. It also makes up for sleeps that last too long.
_BURST_S = 0.005


class Link:
    def __init__(self, bytes_per_s, limits_each_stream=False):
        self.bytes_per_s, self._limits_each_stream = bytes_per_s, limits_each_stream
        self._lock, self._free_at_s, self._sent = threading.Lock(), defaultdict(float), []

    def __call__(self, stream, size_bytes):
        key = stream if self._limits_each_stream else None
        with self._lock:
            start_s = max(self._free_at_s[key], time.perf_counter() - _BURST_S)
            end_s = self._free_at_s[key] = start_s + size_bytes / self.bytes_per_s
        time.sleep(max(0, end_s - time.perf_counter()))
        self._sent.append((time.perf_counter(), size_bytes))

    def bytes_since(self, start_s):
        return sum(size_bytes for at_s, size_bytes in self._sent if at_s > start_s)
