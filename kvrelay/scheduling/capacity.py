"""Judges a run of requests against the goals, and finds the highest load that passes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvrelay.scheduling.goals import Goals

_MIN_SHARE_MET = 0.9
# No first token may take longer than this many goals.
_MAX_WAIT_GOALS = 20
# A fleet that needs longer than this, over the time in which requests came, is not keeping up.
_MAX_STRETCH = 1.05
_PRECISION = 1.015


class Outcome(NamedTuple):
    """How a run of requests went."""

    share_met: float
    p99_ttft_s: float
    worst_ttft_s: float
    # From the first arrival to the last first token, over the time to the last arrival.
    stretch: float

    @classmethod
    def of(
        cls,
        arrivals_s: Sequence[float],
        ttfts_s: Sequence[float],
        gaps_met: Sequence[bool],
        goals: Goals,
    ) -> "Outcome":
        since_first_s = np.subtract(arrivals_s, min(arrivals_s))
        ttft_s = np.array(ttfts_s)
        return cls(
            float(np.mean((ttft_s <= goals.ttft_s) & np.array(gaps_met))),
            float(np.percentile(ttft_s, 99)),
            float(ttft_s.max()),
            float((since_first_s + ttft_s).max() / since_first_s.max()),
        )

    def passes(self, goals: Goals) -> bool:
        is_fair = self.worst_ttft_s <= _MAX_WAIT_GOALS * goals.ttft_s
        return self.share_met >= _MIN_SHARE_MET and is_fair and self.stretch <= _MAX_STRETCH


def highest_load(passes: Callable[[float], bool], low: float, high: float) -> float:
    """The highest load between the two that passes, or 0 if not even `low` does."""
    if not passes(low):
        return 0
    while high > _PRECISION * low:
        middle = (low * high) ** 0.5
        if passes(middle):
            low = middle
        else:
            high = middle
    return low
