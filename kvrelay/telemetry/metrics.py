"""Prometheus metrics made from workers' statuses, and the HTTP server for a service's metrics."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.fleet.reasons import FailedLoan, Fallback, LocalPrefill, Migration
from kvrelay.fleet.roles import decodes, role_name
from kvrelay.net.addresses import Address, reserve_ports
from kvrelay.v1.fleet_pb2 import Member, Worker

# The upper bounds of vLLM's inter_token_latency_seconds. Workers count by them, for gateways.
GAP_BOUNDS_S = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)

_WORKER_FIELDS = (
    (GaugeMetricFamily, "running_requests", "Requests queued or running on a worker."),
    (GaugeMetricFamily, "queued_tokens", "Prompt tokens that a worker has yet to finish."),
    (GaugeMetricFamily, "pinned_blocks", "Blocks that a worker holds for handoffs."),
    (GaugeMetricFamily, "quarantined_blocks", "Blocks that a failed pull may still write to."),
    (GaugeMetricFamily, "total_blocks", "Blocks in a worker's cache."),
    (GaugeMetricFamily, "free_blocks", "Blocks that no request or pin holds."),
    (CounterMetricFamily, "starvations", "Times that a stuck engine took blocks from handoffs."),
    (CounterMetricFamily, "pulls", "Confirmed pulls."),
    (CounterMetricFamily, "pulled_blocks", "Blocks that confirmed pulls moved."),
    (CounterMetricFamily, "pulled_ahead_blocks", "Those of them pulled while prefill still ran."),
    (CounterMetricFamily, "pulled_bytes", "Bytes that confirmed pulls moved."),
    (CounterMetricFamily, "borrowed_blocks", "Blocks pulled from peers' prefix caches."),
)
_LABELLED_FIELDS = (
    ("fallbacks", "reason", "Handoffs that were wanted and failed."),
    ("local_prefills", "reason", "Handoffs that were skipped by choice."),
    ("migrations", "reason", "Requests taken over from another decode worker."),
    ("failed_loans", "reason", "Loans that were asked for, and brought no blocks."),
    ("transport_bytes", "transport", "Bytes that confirmed pulls moved."),
)
_REASONS: dict[str, list[str]] = {
    "fallbacks": [*Fallback],
    "local_prefills": [*LocalPrefill],
    "migrations": [*Migration],
    "failed_loans": [*FailedLoan],
}


def model_of(worker: Worker) -> str:
    """The name that a worker's model goes by in metrics, as in vLLM's: the first that it serves."""
    return worker.models[0] if worker.models else ""


class WorkersCollector(Collector):
    """Exports workers' statuses as metrics. A worker exports its own, and a gateway everyone's."""

    def __init__(self, members: Callable[[], Sequence[Member]]) -> None:
        self._members = members

    def collect(self) -> Iterator[Metric]:
        members = [member for member in self._members() if member.worker.id]
        for family, field, text in _WORKER_FIELDS:
            metric = family(f"kvrelay_{field}", text, labels=["worker", "role", "model"])
            for member in members:
                labels = [member.worker.id, role_name(member.status.role), model_of(member.worker)]
                metric.add_metric(labels, getattr(member.status, field))
            yield metric
        for field, label, text in _LABELLED_FIELDS:
            counter = CounterMetricFamily(
                f"kvrelay_{field}", text, labels=["worker", "model", label]
            )
            for member in members:
                # Every reason starts at 0, or Prometheus would see no increase at its first count.
                counts_it = decodes(member.status.role) or field == "failed_loans"
                known = _REASONS.get(field, ()) if counts_it else ()
                counts = dict.fromkeys(known, 0) | dict(getattr(member.status, field))
                for key, count in counts.items():
                    counter.add_metric([member.worker.id, model_of(member.worker), str(key)], count)
            yield counter


class LabelledCollector(Collector):
    """Exports another collector's metrics, and adds labels to those whose names have a prefix."""

    def __init__(self, inner: Collector, prefix: str, labels: Callable[[], dict[str, str]]) -> None:
        self._inner = inner
        self._prefix = prefix
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        labels = self._labels()
        for metric in self._inner.collect():
            if metric.name.startswith(self._prefix):
                metric.samples = [s._replace(labels=labels | s.labels) for s in metric.samples]
            yield metric


@contextlib.contextmanager
def serving_metrics(address: Address, registry: CollectorRegistry) -> Iterator[int]:
    """Serves the metrics over HTTP, and yields the port. Raises SetupError if the port is busy."""
    reserve_ports(*address)
    server, _ = start_http_server(address.port, address.host, registry)
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
