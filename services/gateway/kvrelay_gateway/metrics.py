"""What /metrics shows: this gateway's requests, and the fleet as it sees it."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.fleet import role_name
from kvrelay_gateway.routing import Fleet

_WORKER_FIELDS = (
    (GaugeMetricFamily, "running_requests", "Requests queued or running on a worker."),
    (GaugeMetricFamily, "queued_tokens", "Prompt tokens that a prefill worker has yet to finish."),
    (GaugeMetricFamily, "pinned_blocks", "Blocks that a worker holds for handoffs."),
    (GaugeMetricFamily, "free_blocks", "Blocks that no request or pin holds."),
    (CounterMetricFamily, "pulls", "Confirmed pulls."),
    (CounterMetricFamily, "pulled_blocks", "Blocks that confirmed pulls moved."),
    (CounterMetricFamily, "pulled_bytes", "Bytes that confirmed pulls moved."),
)
_REASON_FIELDS = (
    ("fallbacks", "Handoffs that were wanted and failed."),
    ("local_prefills", "Handoffs that were skipped by choice."),
    ("migrations", "Streams taken over from a lost decode worker."),
)


class _FleetCollector(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        members = [view.member for view in self._fleet.workers.values()]
        for family, field, text in _WORKER_FIELDS:
            metric = family(f"kvrelay_{field}", text, labels=["worker", "role"])
            for member in members:
                labels = [member.worker.id, role_name(member.worker.role)]
                metric.add_metric(labels, getattr(member.status, field))
            yield metric
        for field, text in _REASON_FIELDS:
            counter = CounterMetricFamily(f"kvrelay_{field}", text, labels=["worker", "reason"])
            for member in members:
                for reason, count in getattr(member.status, field).items():
                    counter.add_metric([member.worker.id, reason], count)
            yield counter


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._registry = CollectorRegistry()
        self._registry.register(_FleetCollector(fleet))
        self._responses = Counter(
            "kvrelay_gateway_responses",
            "Responses to inference requests, by their HTTP status.",
            ["api", "route", "status"],
            registry=self._registry,
        )

    def responded(self, api: str, route: str, status: int) -> None:
        self._responses.labels(api, route, int(status)).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)
