"""Judges a run of requests against the goals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvrelay.replay.engine import Request
from kvrelay.scheduling.goals import Goals

MIN_SHARE_MET = 0.9
# No first token may take longer than this many goals.
MAX_WAIT_GOALS = 20
# A fleet that needs longer than this, over the time in which requests came, is not keeping up.
_MAX_STRETCH = 1.05


class Outcome(NamedTuple):
    """How a run of requests went."""

    share_met: float
    p99_ttft_s: float
    worst_ttft_s: float
    # From the first arrival to the last, and to the last first token.
    arriving_s: float
    serving_s: float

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
            float(since_first_s.max()),
            float((since_first_s + ttft_s).max()),
        )

    @classmethod
    def of_replay(cls, requests: Sequence[Request], goals: Goals) -> "Outcome":
        return cls.of(
            [request.arrival.at_s for request in requests],
            [request.ttft_s for request in requests],
            [request.met_gap_goal for request in requests],
            goals,
        )

    def keeps_up(self, slack_s: float) -> bool:
        """`slack_s` is how long even an idle fleet may take over the last prompt."""
        return self.serving_s <= max(_MAX_STRETCH * self.arriving_s, self.arriving_s + slack_s)

    def passes(self, goals: Goals) -> bool:
        is_fair = self.worst_ttft_s <= MAX_WAIT_GOALS * goals.ttft_s
        return self.share_met >= MIN_SHARE_MET and is_fair and self.keeps_up(goals.ttft_s)
