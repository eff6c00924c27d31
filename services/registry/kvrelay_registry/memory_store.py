"""The embedded store, for a registry that runs without Redis."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from kvrelay_registry.store import Sample, Table

_SWEEP_INTERVAL_S = 10.0


class KeyFeed:
    """Gathers changed keys until they are read, so it holds each key at most once."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._changed = asyncio.Event()

    def add(self, key: str) -> None:
        self._keys.add(key)
        self.wake()

    def wake(self) -> None:
        """Ends a reader's wait, even if no key has changed."""
        self._changed.set()

    async def changed_keys(self, timeout_s: float) -> set[str]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        self._changed.clear()
        keys = self._keys
        self._keys = set()
        return keys


class MemoryStore:
    """The store of a registry without Redis. It is in that process's memory, and ends with it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each entry is a value and its deadline.
        self._tables: dict[Table, dict[str, tuple[bytes, float]]] = defaultdict(dict)
        self._feeds: dict[Table, set[KeyFeed]] = defaultdict(set)
        self._next_sweep = 0.0

    async def check(self) -> None:
        pass

    async def get(self, table: Table, key: str) -> bytes | None:
        return self._live_value(table, key)

    async def swap(
        self, table: Table, key: str, expected: bytes | None, new: bytes | None, ttl_s: float
    ) -> bool:
        if self._clock() >= self._next_sweep:
            self._sweep()
        if self._live_value(table, key) != expected:
            return False
        if new is None:
            self._tables[table].pop(key, None)
        else:
            self._tables[table][key] = new, self._clock() + ttl_s
        if new != expected:
            for feed in self._feeds[table]:
                feed.add(key)
        return True

    async def items(self, table: Table) -> dict[str, bytes]:
        now = self._clock()
        return {key: value for key, (value, end) in self._tables[table].items() if end > now}

    async def sample(self, table: Table, max_count: int, max_bytes: int) -> Sample:
        items = await self.items(table)
        values: list[bytes] = []
        for value in items.values():
            if len(values) >= max_count or max_bytes <= 0:
                break
            values.append(value)
            max_bytes -= len(value)
        return Sample(values, len(items))

    @contextlib.asynccontextmanager
    async def feed(self, table: Table) -> AsyncIterator[KeyFeed]:
        feed = KeyFeed()
        self._feeds[table].add(feed)
        try:
            yield feed
        finally:
            self._feeds[table].remove(feed)

    async def close(self) -> None:
        self._tables.clear()

    def _live_value(self, table: Table, key: str) -> bytes | None:
        value, end = self._tables[table].get(key, (None, 0))
        return value if end > self._clock() else None

    def _sweep(self) -> None:
        now = self._clock()
        self._next_sweep = now + _SWEEP_INTERVAL_S
        for table, entries in self._tables.items():
            self._tables[table] = {key: (v, end) for key, (v, end) in entries.items() if end > now}
