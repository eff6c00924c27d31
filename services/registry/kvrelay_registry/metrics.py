"""What the registry's /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from kvrelay_registry.watch import WorkerWatch


class Metrics(CollectorRegistry):
    """The Prometheus metrics of one registry replica."""

    def __init__(self, watch: WorkerWatch) -> None:
        super().__init__()
        ProcessCollector(registry=self)
        for name, text, read in (
            ("store_up", "1 while the store takes writes.", lambda: float(watch.store_is_up)),
            ("workers", "Workers that hold a lease.", watch.num_workers),
        ):
            Gauge(f"kvrelay_registry_{name}", text, registry=self).set_function(read)
        self.calls = Counter(
            "kvrelay_registry_calls",
            "Calls, by their gRPC status.",
            ["method", "code"],
            registry=self,
        )
