"""How much a prefill worker has yet to compute, and how long that will take. No I/O."""

import contextlib
import time
from collections.abc import Callable, Iterator

# The pace is a moving average. Each finished prompt scales the earlier ones' weight by this.
_MEMORY = 0.95


class Backlog:
    """A prefill worker's queued tokens, and its recent pace."""

    def __init__(self, max_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.tokens = 0
        self._max_s = max_s
        self._clock = clock
        self._done_tokens = self._busy_s = self._since = 0.0

    @property
    def saturated(self) -> bool:
        """Whether at its recent pace the work will take over `max_s`. False with no pace yet."""
        return self.tokens * self._busy_s > self._max_s * self._done_tokens

    @contextlib.contextmanager
    def holding(self, num_tokens: int) -> Iterator[None]:
        """Counts a prompt's tokens while it is prefilled, and updates the pace if that succeeds."""
        if not self.tokens:
            self._since = self._clock()
        self.tokens += num_tokens
        try:
            yield
        finally:
            self.tokens -= num_tokens
        now = self._clock()
        self._done_tokens = self._done_tokens * _MEMORY + num_tokens
        self._busy_s = self._busy_s * _MEMORY + now - self._since
        self._since = now
