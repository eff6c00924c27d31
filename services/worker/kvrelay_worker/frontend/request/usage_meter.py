"""Counts and times one prompt's tokens, for the metrics and its gateway's access log. No I/O."""

import bisect
from collections.abc import Callable

from prometheus_client import Histogram

from kvrelay.scheduling.goals import Goals, gaps_meet_goal
from kvrelay.telemetry.metrics import GAP_BOUNDS_S
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_worker.frontend.request.timeline import BUCKETS_S

_REPORT_INTERVAL_S = 1.0
_FIRST_TOKEN = Histogram(
    "kvrelay_first_token_seconds", "From a stream's arrival to its first token.", buckets=BUCKETS_S
)
_INTER_TOKEN = Histogram(
    "kvrelay_inter_token_seconds", "Between a stream's tokens.", buckets=BUCKETS_S
)


class UsageMeter:
    """One prompt's token counts, TTFT and ITL. Times are seconds since the request arrived."""

    def __init__(
        self,
        usage: PromptUsage,
        num_choices: int,
        is_streamed: bool,
        report: Callable[[PromptUsage], bool],
        goals: Goals,
    ) -> None:
        """`report` returns whether it has sent the usage."""
        self.usage = usage
        # How many of the first tokens were made and timed by other decode workers.
        self.num_past = 0
        self._is_streamed = is_streamed
        self._report = report
        self._tokens = [0] * num_choices
        self._reasons = [""] * num_choices
        self._latest_s = [0.0] * num_choices
        self._gap_counts = [0] * (len(GAP_BOUNDS_S) + 1)
        self._gaps_total_s = 0.0
        self._report_at_s = 0.0
        self._goals = goals
        self._num_gaps = 0
        self._num_slow_gaps = 0

    def num_tokens(self, choice: int) -> int:
        return self._tokens[choice]

    def add(self, choice: int, count: int, first_s: float, last_s: float, reason: str) -> None:
        """Takes a choice's next tokens. `first_s` matters only if its first is among them."""
        is_first = not self._tokens[choice]
        if is_first and not self.usage.first_token_s:
            self.usage.first_token_s = first_s
            if self._is_streamed and not self.num_past:
                _FIRST_TOKEN.observe(first_s)
        span_s = max(0, last_s - (first_s if is_first else self._latest_s[choice]))
        num_gaps = count - 1 if is_first else count
        if num_gaps > 0 and sum(self._tokens) + count > self.num_past:
            self._gap_counts[bisect.bisect_left(GAP_BOUNDS_S, span_s / num_gaps)] += num_gaps
            self._gaps_total_s += span_s
            self._num_gaps += num_gaps
            if span_s / num_gaps > self._goals.itl_s:
                self._num_slow_gaps += num_gaps
            if self._is_streamed:
                _INTER_TOKEN.observe(span_s)
        self._tokens[choice] += count
        self._reasons[choice] = reason
        self._latest_s[choice] = last_s

    def report_if_due(self, now_s: float) -> None:
        """Reports the usage once an interval, and when every choice has finished."""
        if now_s < self._report_at_s and not all(self._reasons):
            return
        self._report_at_s = now_s + _REPORT_INTERVAL_S
        usage = self.usage
        usage.generated_tokens[:] = self._tokens
        usage.finish_reasons[:] = self._reasons
        usage.gap_counts[:] = self._gap_counts
        usage.gaps_total_s = self._gaps_total_s
        usage.ttft_goal_s = self._goals.ttft_s
        usage.misses_itl_goal = not gaps_meet_goal(self._num_gaps, self._num_slow_gaps)
        usage.last_token_s = max(self._latest_s)
        if self._report(usage):
            self._gap_counts = [0] * len(self._gap_counts)
            self._gaps_total_s = 0
