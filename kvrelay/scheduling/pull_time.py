"""How long a worker's pulls take, and so whether pulling a prefix beats computing it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

# Each sample scales the earlier ones' weight by this.
_MEMORY = 0.9
# The first pull from a peer also pays for its connection, so one sample says little.
_MIN_SAMPLES = 3
# A worker that has stopped borrowing measures nothing, so after this long it tries again.
_LAPSE_S = 60.0


@dataclass
class _Average:
    """A moving average of seconds for each unit."""

    units: float = 0
    seconds: float = 0
    samples: int = 0

    def add(self, units: float, seconds: float) -> None:
        if units > 0 and seconds > 0:
            self.units = self.units * _MEMORY + units
            self.seconds = self.seconds * _MEMORY + seconds
            self.samples += 1

    def of(self, units: float) -> float:
        """The seconds that this many units take. 0 until that is known."""
        return units * self.seconds / self.units if self.samples >= _MIN_SAMPLES else 0


def min_loan_tokens(tokens_per_s: float, pull_token_s: float, wait_s: float) -> float:
    """The fewest tokens for which a loan pays: 0 if the speed is unknown, and infinite if none."""
    if not tokens_per_s:
        return 0
    saved_s = 1 / tokens_per_s - pull_token_s
    return wait_s / saved_s if saved_s > 0 else math.inf


class PullTimer:
    """A worker's measured time to pull a token, and to hear from a lender."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._asked_at = clock()
        self._pull = _Average()
        self._wait = _Average()

    def pulled(self, num_tokens: int, seconds: float) -> None:
        self._pull.add(num_tokens, seconds)

    def waited(self, seconds: float) -> None:
        """Notes how long a lender took to answer, or to fail."""
        self._wait.add(1, seconds)
        self._asked_at = self._clock()

    def pull_s(self, num_tokens: int) -> float:
        return self._pull.of(num_tokens)

    def min_loan_tokens(self, tokens_per_s: float) -> float:
        """For an engine that computes prompts at that speed."""
        if self._clock() - self._asked_at > _LAPSE_S:
            self._pull = _Average()
            self._wait = _Average()
            self._asked_at = self._clock()
        return min_loan_tokens(tokens_per_s, self._pull.of(1), self._wait.of(1))
