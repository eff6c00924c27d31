"""A task on the network thread for each pin or pull that needs one. Most end too soon to."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from kvrelay.tasks import Tasks

T = TypeVar("T")

# An item that lasts gets its task within two of these.
DELAY_S = 0.25


class Escorts(Generic[T]):
    """Runs `escort(item, ended)` for each item that lasts. Any thread may begin and end items.

    One that ends first costs no call, and does not even wake the network thread.
    """

    def __init__(self, escort: Callable[[T, asyncio.Event], Coroutine[Any, Any, None]]) -> None:
        self._escort = escort
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._lock = threading.Lock()
        # When each began that has no task yet, and the event of each that has one.
        self._waiting: dict[T, float] = {}
        self._ended: dict[T, asyncio.Event] = {}
        self._is_ticking = False
        # Each task, by its event.
        self._running: dict[asyncio.Event, asyncio.Task[object]] = {}

    def begin(self, item: T) -> None:
        with self._lock:
            self._waiting[item] = time.monotonic()
            if not self._is_ticking:
                self._is_ticking = True
                self._loop.call_soon_threadsafe(self._loop.call_later, DELAY_S, self._tick)

    def hurry(self, item: T) -> None:
        """Starts the item's task now, unless it has one."""
        with self._lock:
            self._start(item)

    def end(self, item: T) -> None:
        with self._lock:
            self._waiting.pop(item, None)
            if ended := self._ended.pop(item, None):
                self._loop.call_soon_threadsafe(ended.set)

    async def aclose(self, grace_s: float = 0) -> None:
        """Cancels the tasks. Those of items that have ended first get `grace_s` to finish."""
        with self._lock:
            self._waiting.clear()
        if finishing := [task for ended, task in self._running.items() if ended.is_set()]:
            await asyncio.wait(finishing, timeout=grace_s)
        await self._tasks.cancel()

    def _tick(self) -> None:
        with self._lock:
            for item, began_s in list(self._waiting.items()):
                if time.monotonic() - began_s >= DELAY_S:
                    self._start(item)
            self._is_ticking = bool(self._waiting)
            if self._is_ticking:
                self._loop.call_later(DELAY_S, self._tick)

    def _start(self, item: T) -> None:
        if self._waiting.pop(item, None) is not None:
            ended = asyncio.Event()
            self._ended[item] = ended
            self._loop.call_soon_threadsafe(self._spawn, item, ended)

    def _spawn(self, item: T, ended: asyncio.Event) -> None:
        task = self._running[ended] = self._tasks.spawn(self._escort(item, ended))
        task.add_done_callback(lambda _: self._running.pop(ended))
