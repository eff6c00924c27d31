"""What /metrics shows: this gateway's requests, and the fleet as it sees it."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from kvrelay.metrics import WorkersCollector
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.routing.fleet import Fleet


class Metrics:
    def __init__(self, fleet: Fleet, admission: Admission) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(WorkersCollector(lambda: [v.member for v in fleet.workers.values()]))
        for name, text, read in (
            ("requests", "Requests that the gateway holds.", admission.num_requests),
            ("decode_workers", "Decode workers that it can use.", fleet.num_usable_decoders),
        ):
            Gauge(f"kvrelay_gateway_{name}", text, registry=registry).set_function(read)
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
