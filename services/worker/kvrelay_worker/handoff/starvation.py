"""Notices an engine whose requests all wait for KV blocks, and says when to take blocks back.

vLLM preempts only running requests. Blocks that pins hold, or requests that have pulled and not yet
run, are out of its reach, and may themselves wait for what this engine cannot do. No I/O.
"""

from collections.abc import Callable

# Longer than vLLM takes to free the blocks of a request or a pin that has ended.
_NOTICE_S = 2.0


class Starvation:
    """Times how long the engine has been starved. After `patience_s`, blocks are taken back.

    The scheduler's thread calls `step`, and any thread may read the rest.
    """

    def __init__(self, patience_s: float, clock: Callable[[], float]) -> None:
        self._patience_s = patience_s
        self._clock = clock
        self._since_s: float | None = None
        self._is_counted = False
        # How many times the engine has run out of patience.
        self.count = 0

    @property
    def is_noticed(self) -> bool:
        """Whether it has lasted long enough to report in the worker's status."""
        return self._lasted_s() >= min(_NOTICE_S, self._patience_s)

    @property
    def is_overdue(self) -> bool:
        """Whether it has lasted long enough to take blocks back."""
        return self._lasted_s() >= self._patience_s

    def step(self, is_starved: bool) -> bool:
        """Notes one step, and returns whether it is time to take blocks back."""
        if not is_starved:
            self._since_s = None
            self._is_counted = False
        elif self._since_s is None:
            self._since_s = self._clock()
        is_due = self.is_overdue
        if is_due and not self._is_counted:
            self.count += 1
            self._is_counted = True
        return is_due

    def _lasted_s(self) -> float:
        since_s = self._since_s
        return 0 if since_s is None else self._clock() - since_s
