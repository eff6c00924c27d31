"""Whether pulling a prefix beats computing it, by what this worker has measured. No I/O."""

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
class _Pace:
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


class LoanRates:
    """This worker's measured time to pull a token and to hear from a lender."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._asked_at = clock()
        # How fast the engine computes prompts, by its own model. 0: unknown.
        self.tokens_per_s = 0.0
        self._pull = _Pace()
        self._wait = _Pace()

    def pulled(self, num_tokens: int, seconds: float) -> None:
        self._pull.add(num_tokens, seconds)

    def waited(self, seconds: float) -> None:
        """Notes how long a lender took to answer, or to fail."""
        self._wait.add(1, seconds)
        self._asked_at = self._clock()

    def compute_s(self, num_tokens: int) -> float:
        return num_tokens / self.tokens_per_s if self.tokens_per_s else 0

    def pull_s(self, num_tokens: int) -> float:
        return self._pull.of(num_tokens)

    def min_tokens(self) -> float:
        """The fewest tokens for which a loan pays: 0 until that is known, and infinite if none."""
        if self._clock() - self._asked_at > _LAPSE_S:
            self._pull = _Pace()
            self._wait = _Pace()
            self._asked_at = self._clock()
        if not (compute_s := self.compute_s(1)):
            return 0
        saved_s = compute_s - self._pull.of(1)
        return self._wait.of(1) / saved_s if saved_s > 0 else math.inf
