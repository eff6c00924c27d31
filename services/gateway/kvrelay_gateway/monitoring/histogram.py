"""The histogram behind the gateway's latency and size metrics."""

import bisect
import itertools
import operator
from collections.abc import Sequence


class Histogram:
    """Counts values in buckets.

    Unlike prometheus_client's, it takes many equal values, or a worker's counts, at once.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self.sum = 0.0
        self._bounds = bounds
        self.counts = [0] * (len(bounds) + 1)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def merge(self, counts: Sequence[int], total: float) -> None:
        """Adds another histogram's counts and sum, if it has the same number of buckets."""
        if len(counts) == len(self.counts):
            self.counts = list(map(operator.add, self.counts, counts))
            self.sum += total

    def buckets(self) -> list[tuple[str, int]]:
        """Each upper bound, and how many values are at most that, as Prometheus wants them."""
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self.counts), strict=True))


def quantile(bounds: Sequence[float], counts: Sequence[int], share: float) -> float | None:
    """The least bound that this share of the values keep to, or else the last. None: no values."""
    if not any(counts):
        return None
    totals = list(itertools.accumulate(counts))
    bucket = bisect.bisect_left(totals, share * totals[-1])
    return bounds[min(bucket, len(bounds) - 1)]
