from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from kvrelay.metrics import WorkersCollector
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.routing.fleet import Fleet


class Metrics(CollectorRegistry):
    """What /metrics shows: this gateway's requests, and the fleet as it sees it."""

    def __init__(self, fleet: Fleet, admission: Admission) -> None:
        super().__init__()
        ProcessCollector(registry=self)
        self.register(WorkersCollector(fleet.members))
        for name, text, read in (
            ("requests", "Requests that the gateway holds.", admission.num_requests),
            ("decode_workers", "Decode workers that it can use.", fleet.num_usable_decoders),
        ):
            Gauge(f"kvrelay_gateway_{name}", text, registry=self).set_function(read)
        self._responses = Counter(
            "kvrelay_gateway_responses",
            "Responses to inference requests, by their HTTP status.",
            ["api", "route", "status"],
            registry=self,
        )

    def responded(self, api: str, route: str, status: int) -> None:
        self._responses.labels(api, route, int(status)).inc()
