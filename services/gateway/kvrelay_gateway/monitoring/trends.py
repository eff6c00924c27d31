"""The last few minutes of each model's traffic, for the status page's plots. No I/O."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from kvrelay_gateway.monitoring.pools import Pools
from kvrelay_gateway.monitoring.traffic import Traffic

INTERVAL_S = 2
_NUM_SAMPLES = 150

Sample = dict[str, float | None]


class Trends:
    """Each model's request rate, TTFT, ITL, goals met and load, as a series of samples."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[Sample]] = {}
        self._totals: dict[str, list[float]] = {}

    def sample(self, traffic: Mapping[str, Traffic], pools: Mapping[str, Pools]) -> None:
        """Adds a sample of what has happened since the last. Call it every INTERVAL_S."""
        self._samples = {m: self._samples.get(m, deque(maxlen=_NUM_SAMPLES)) for m in traffic}
        for model, samples in self._samples.items():
            totals = _totals(traffic[model])
            before = self._totals.get(model, [0] * len(totals))
            self._totals[model] = totals
            ended, failed, num_ttfts, ttfts_s, num_itls, itls_s, judged, met = (
                now - then for now, then in zip(totals, before, strict=True)
            )
            samples.append(
                {
                    "requests_per_s": ended / INTERVAL_S,
                    "failures_per_s": failed / INTERVAL_S,
                    "first_token_ms": round(1000 * ttfts_s / num_ttfts, 1) if num_ttfts else None,
                    "token_gap_ms": round(1000 * itls_s / num_itls, 1) if num_itls else None,
                    "goals_met_percent": round(100 * met / judged) if judged else None,
                    "prefill_requests": pools[model].prefill_requests,
                    "decode_requests": pools[model].decode_requests,
                }
            )

    def document(self) -> dict[str, Any]:
        """For each model, a list of each figure's values, oldest first."""
        models = {
            model: {name: [sample[name] for sample in samples] for name in samples[0]}
            for model, samples in self._samples.items()
        }
        return {"interval_s": INTERVAL_S, "models": models}


def _totals(traffic: Traffic) -> list[float]:
    first = traffic.histograms["time_to_first_token_seconds"]
    gap = traffic.histograms["inter_token_latency_seconds"]
    return [
        *(traffic.responses, traffic.failures, first.count, first.sum, gap.count, gap.sum),
        *(traffic.num_judged, traffic.goals_met["both"]),
    ]
