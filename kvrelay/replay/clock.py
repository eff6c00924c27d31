"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    """Runs actions in the order of their times, with no waiting."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()

    def at(self, at_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (at_s, next(self._numbers), action))

    def run_until(self, until_s: float) -> None:
        while self._events and self._events[0][0] <= until_s:
            self.now_s, _, action = heapq.heappop(self._events)
            action()
        self.now_s = until_s
