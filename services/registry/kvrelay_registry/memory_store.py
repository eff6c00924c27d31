import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from kvrelay_registry.store import Table

_SWEEP_INTERVAL_S = 10.0


class _Entry(NamedTuple):
    value: bytes
    deadline: float


class KeyFeed:
    """Gathers changed keys until they are read, so it holds each key at most once."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._changed = asyncio.Event()

    def add(self, key: str) -> None:
        self._keys.add(key)
        self._changed.set()

    async def changed_keys(self, timeout_s: float) -> set[str]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        self._changed.clear()
        keys, self._keys = self._keys, set()
        return keys


class MemoryStore:
    """The embedded store. It serves one registry process, and ends with it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tables: dict[Table, dict[str, _Entry]] = defaultdict(dict)
        self._feeds: dict[Table, set[KeyFeed]] = defaultdict(set)
        self._next_sweep = 0.0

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
            self._tables[table][key] = _Entry(new, self._clock() + ttl_s)
        if new != expected:
            for feed in self._feeds[table]:
                feed.add(key)
        return True

    async def items(self, table: Table) -> dict[str, bytes]:
        now = self._clock()
        return {key: e.value for key, e in self._tables[table].items() if e.deadline > now}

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
        entry = self._tables[table].get(key)
        return entry.value if entry and entry.deadline > self._clock() else None

    def _sweep(self) -> None:
        now = self._clock()
        self._next_sweep = now + _SWEEP_INTERVAL_S
        for table, entries in self._tables.items():
            self._tables[table] = {key: e for key, e in entries.items() if e.deadline > now}
