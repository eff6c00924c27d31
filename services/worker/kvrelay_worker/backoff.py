"""How long to leave something alone that keeps failing. No I/O."""

import math
from collections.abc import Callable


class Backoff:
    """A pause that doubles each time that it is started again."""

    def __init__(self, first_s: float, longest_s: float, clock: Callable[[], float]) -> None:
        self._next_s = first_s
        self._longest_s = longest_s
        self._clock = clock
        self._ends_at_s = -math.inf

    @property
    def is_paused(self) -> bool:
        return self._clock() < self._ends_at_s

    def pause(self) -> float:
        """Starts the next pause, and returns its length."""
        length_s = self._next_s
        self._next_s = min(self._longest_s, 2 * length_s)
        self._ends_at_s = self._clock() + length_s
        return length_s

    def pause_for_good(self) -> None:
        self._ends_at_s = math.inf
