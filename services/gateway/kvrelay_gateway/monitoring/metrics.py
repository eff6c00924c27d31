"""What the gateway's /metrics shows: its own requests, vLLM's series, and the fleet's health."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvrelay.fleet.health import DOWN, HEALTHY
from kvrelay.replay.sizing import Split
from kvrelay.telemetry.metrics import WorkersCollector
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.monitoring.pools import Pools, pools_by_model
from kvrelay_gateway.monitoring.wanted import WorkersWanted

# Workers export vLLM's series too, with their own roles.
_LABELS = ["model_name", "role"]
_ROLE = "gateway"
_HELP = "As in vLLM, over the whole course of this gateway's requests."
_GAUGES: dict[str, Callable[[Pools], float]] = {
    "num_requests_running": lambda pools: pools.held - pools.num_waiting,
    "num_requests_waiting": lambda pools: pools.num_waiting,
    "kv_cache_usage_perc": lambda pools: pools.cache_usage,
}


def gateway_metrics(
    monitor: Monitor,
    wanted: WorkersWanted,
    num_requests: Callable[[], int],
    is_watching: Callable[[], bool],
) -> CollectorRegistry:
    """Collects all that /metrics shows in one Prometheus registry."""
    registry = CollectorRegistry()
    fleet = monitor.fleet
    ProcessCollector(registry=registry)
    registry.register(WorkersCollector(fleet.members))
    for collector in _Health(monitor, wanted), _Goals(monitor), _VllmSeries(monitor):
        registry.register(collector)
    for name, text, read in (
        ("requests", "Requests that the gateway holds.", num_requests),
        ("decode_workers", "Decode workers that it can use.", fleet.num_usable_decoders),
        ("registry_up", "1 while a registry tells it of the fleet's changes.", is_watching),
    ):
        Gauge(f"kvrelay_gateway_{name}", text, registry=registry).set_function(read)
    return registry


class _Health(Collector):
    """Exports the count of responses, and each model's health and workers."""

    def __init__(self, monitor: Monitor, wanted: WorkersWanted) -> None:
        self._monitor = monitor
        self._wanted = wanted

    def collect(self) -> Iterator[Metric]:
        responses = CounterMetricFamily(
            "kvrelay_gateway_responses",
            "Requests that have ended, by the HTTP status of their end.",
            labels=["api", "route", "model", "status"],
        )
        for labels, count in self._monitor.responses.items():
            responses.add_metric(labels, count)
        up = GaugeMetricFamily(
            "kvrelay_model_up", "1 if a decode worker of the model is ready.", labels=["model"]
        )
        healthy = GaugeMetricFamily(
            "kvrelay_model_healthy",
            "1 if `kvrelay status` finds nothing amiss with the model.",
            labels=["model"],
        )
        workers = GaugeMetricFamily(
            "kvrelay_model_workers", "The model's workers that are ready.", labels=["model", "role"]
        )
        lost = GaugeMetricFamily(
            "kvrelay_model_lost_workers",
            "The model's workers that went without draining, and that none has replaced.",
            labels=["model"],
        )
        wanted = GaugeMetricFamily(
            "kvrelay_workers_wanted",
            "The fewest workers with which the whole fleet's recent load would meet the goals.",
            labels=["model", "role"],
        )
        for model in self._monitor.fleet_document()["models"]:
            up.add_metric([model["name"]], model["health"] != DOWN)
            healthy.add_metric([model["name"]], model["health"] == HEALTHY)
            lost.add_metric([model["name"]], model["lost_workers"])
            present = Split(model["prefill_workers"], model["decode_workers"])
            for family, split in (
                (workers, present),
                (wanted, self._wanted.of(model["name"], present)),
            ):
                for role, count in split._asdict().items():
                    family.add_metric([model["name"], role], count)
        yield from (responses, up, healthy, workers, lost, wanted)


class _Goals(Collector):
    """Exports how many prompts met their worker's latency goals."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        judged = CounterMetricFamily(
            "kvrelay_goals_judged", "Answered prompts whose worker had goals.", labels=["model"]
        )
        met = CounterMetricFamily(
            "kvrelay_goals_met", "Those that met a goal, or both.", labels=["model", "goal"]
        )
        for model, traffic in self._monitor.traffic_by_model().items():
            judged.add_metric([model], traffic.num_judged)
            for goal, count in traffic.goals_met.items():
                met.add_metric([model, goal], count)
        yield from (judged, met)


class _VllmSeries(Collector):
    """Exports the gateway's traffic under vLLM's own metric names."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}

        def family(kind: Callable[..., Metric], name: str, *more_labels: str) -> Any:
            if name not in families:
                families[name] = kind(f"vllm:{name}", _HELP, labels=[*_LABELS, *more_labels])
            return families[name]

        pools = pools_by_model(self._monitor.fleet.views())
        for model, traffic in self._monitor.traffic_by_model().items():
            labels = [model, _ROLE]
            for name, read in _GAUGES.items():
                family(GaugeMetricFamily, name).add_metric(labels, read(pools[model]))
            for name, count in traffic.counters.items():
                family(CounterMetricFamily, name).add_metric(labels, count)
            successes = family(CounterMetricFamily, "request_success", "finished_reason")
            for reason, count in traffic.finish_reasons.items():
                successes.add_metric([*labels, reason], count)
            for name, values in traffic.histograms.items():
                family(HistogramMetricFamily, name).add_metric(labels, values.buckets(), values.sum)
        yield from families.values()
