"""The last few minutes of each model's traffic, for its health and for the plots. No I/O."""

import operator
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.telemetry.metrics import GAP_BOUNDS_S
from kvrelay_gateway.monitoring.histogram import quantile
from kvrelay_gateway.monitoring.pools import Pools
from kvrelay_gateway.monitoring.traffic import FINE_BOUNDS_S, Traffic

INTERVAL_S = 2
_NUM_SAMPLES = 150
_SAMPLES_A_MINUTE = 60 // INTERVAL_S
_QUANTILES = {"p50": 0.5, "p99": 0.99, "max": 1.0}

Figures = dict[str, float | None]


@dataclass(frozen=True)
class _Totals:
    """A model's counts at one moment."""

    counts: dict[str, int]
    first_tokens: Sequence[int]
    gaps: Sequence[int]

    @staticmethod
    def of(traffic: Traffic) -> "_Totals":
        counts = {
            "requests": traffic.responses,
            "refused": traffic.refusals,
            "failed": traffic.failures,
            "judged": traffic.num_judged,
            **{f"met_{goal}": count for goal, count in traffic.goals_met.items()},
        }
        gaps = traffic.histograms["inter_token_latency_seconds"]
        return _Totals(counts, list(traffic.first_tokens.counts), list(gaps.counts))

    def counts_since(self, then: "_Totals") -> dict[str, int]:
        return {name: count - then.counts[name] for name, count in self.counts.items()}

    def latencies_since(self, then: "_Totals") -> Figures:
        """Percentiles, each as the upper bound of its bucket. None: there was no such token."""
        figures: Figures = {}
        for name, bounds_s, now, before in (
            ("first_token", FINE_BOUNDS_S, self.first_tokens, then.first_tokens),
            ("token_gap", GAP_BOUNDS_S, self.gaps, then.gaps),
        ):
            counts = list(map(operator.sub, now, before))
            for label, share in _QUANTILES.items():
                value_s = quantile(bounds_s, counts, share)
                figures[f"{name}_{label}_ms"] = value_s and round(1000 * value_s, 1)
        return figures


_NOTHING = _Totals.of(Traffic(0))


class Trends:
    """Each model's request rate, TTFT, ITL, goals met and load, as a series of samples."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[Figures]] = {}
        # At each sample of the last minute, oldest first.
        self._totals: dict[str, deque[_Totals]] = {}

    def sample(self, traffic: Mapping[str, Traffic], pools: Mapping[str, Pools]) -> None:
        """Adds a sample of what has happened since the last. Call it every INTERVAL_S."""
        for model in traffic:
            if model not in self._samples:
                self._samples[model] = deque(maxlen=_NUM_SAMPLES)
                self._totals[model] = deque([_NOTHING], maxlen=_SAMPLES_A_MINUTE)
            before = self._totals[model][-1]
            now = _Totals.of(traffic[model])
            self._totals[model].append(now)
            counts = now.counts_since(before)
            judged = counts["judged"]
            figures: Figures = {
                "requests_per_s": counts["requests"] / INTERVAL_S,
                "unserved_per_s": (counts["refused"] + counts["failed"]) / INTERVAL_S,
                "goals_met_percent": round(100 * counts["met_both"] / judged) if judged else None,
                "prefill_requests": pools[model].prefill_requests,
                "decode_requests": pools[model].decode_requests,
            }
            self._samples[model].append(figures | now.latencies_since(before))

    def last_minute(self, model: str, traffic: Traffic) -> dict[str, Any]:
        """The model's counts and percentiles, over the minute up to now."""
        then = self._totals.get(model, [_NOTHING])[0]
        now = _Totals.of(traffic)
        return {**now.counts_since(then), **now.latencies_since(then)}

    def document(self) -> dict[str, Any]:
        """For each model, a list of each figure's values, oldest first."""
        models = {
            model: {name: [sample[name] for sample in samples] for name in samples[0]}
            for model, samples in self._samples.items()
        }
        return {"interval_s": INTERVAL_S, "models": models}
