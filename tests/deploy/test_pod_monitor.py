"""The chart's PodMonitor and the adapter's rule, with a real Prometheus and a real gateway."""

import asyncio
import contextlib
import re

import httpx
import pytest
import yaml
from prometheus_client import CollectorRegistry, Gauge

from harness.processes import Process, eventually_passes, free_port
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.telemetry.metrics import serving_metrics
from tests.deploy.test_helm import SCALING, render_file
from tests.support.tools import ROOT, tool

pytestmark = pytest.mark.slow

# Neither a selector nor a regular expression could hold it as it is.
MODEL = "/models/Chat (v1.5)+"


def scrape_config(endpoint, container, addresses):
    """What Prometheus's operator makes of an endpoint, with these targets in place of pods."""

    def rules(name):
        return [
            {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
            for rule in endpoint[name]
        ]

    labels = {"namespace": "n", "__meta_kubernetes_pod_container_name": container}
    pods = [{"targets": [a], "labels": labels | {"pod": str(n)}} for n, a in enumerate(addresses)]
    return {
        "job_name": endpoint["port"],
        "scrape_interval": endpoint["interval"],
        "static_configs": pods,
        "relabel_configs": rules("relabelings"),
        "metric_relabel_configs": rules("metricRelabelings"),
    }


def adapters_query(scaler):
    """What prometheus-adapter asks Prometheus for this autoscaler."""
    values = yaml.safe_load((ROOT / "deploy/helm/prometheus-adapter.yaml").read_text())
    (rule,) = values["rules"]["external"]
    metric = scaler["spec"]["metrics"][0]["external"]["metric"]
    labels = metric["selector"]["matchLabels"] | {"namespace": "n"}
    matchers = ",".join(f'{name}="{value}"' for name, value in labels.items())
    query = rule["metricsQuery"].replace("<<.Series>>", metric["name"])
    return query.replace("<<.LabelMatchers>>", matchers)


async def test_autoscaler_gets_its_pools_figure_and_no_request_counts_twice(front, tmp_path):
    flags = ["--served-model-name", MODEL, "alias"]
    values = yaml.safe_dump({"worker": {"vllmFlags": flags}, "metrics": {"interval": "200ms"}})
    objects = render_file(tmp_path, values, "--set", SCALING)
    for name, model in ("a", MODEL), ("b", MODEL), ("c", "other"):
        await front.add_worker(name, model=model)
    registry, port = CollectorRegistry(), free_port()
    Gauge("vllm:num_requests_running", "An engine's own.", registry=registry).set(7)
    with contextlib.ExitStack() as stack:
        worker_port = stack.enter_context(serving_metrics(Address(LOOPBACK, 0), registry))
        gateways, others = objects["PodMonitor", "r-fleet"]["spec"]["podMetricsEndpoints"]
        jobs = [
            scrape_config(gateways, "gateway", [str(front.gateway.http_address)] * 2),
            scrape_config(others, "worker", [f"{LOOPBACK}:{worker_port}"]),
        ]
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": jobs}))
        command = [tool("prometheus"), f"--config.file={tmp_path}/config.yaml"]
        command += [f"--web.listen-address={LOOPBACK}:{port}", f"--storage.tsdb.path={tmp_path}/db"]
        stack.enter_context(contextlib.closing(Process(command, tmp_path / "log")))

        def ask(query):
            with contextlib.suppress(httpx.TransportError, ValueError):
                url = f"http://{LOOPBACK}:{port}/api/v1/query"
                answer = httpx.get(url, params={"query": query}, trust_env=False)
                return [series["value"][1] for series in answer.json()["data"]["result"]]

        def assert_figures():
            # The alerts know kvrelay's targets by this pattern.
            assert ask('sum(up{job=~"kvrelay.*"})') == ["3"]
            assert ask(adapters_query(objects["HorizontalPodAutoscaler", "r-decode"])) == ["2"]
            assert ask(adapters_query(objects["HorizontalPodAutoscaler", "r-prefill"])) == ["0"]
            assert ask("sum(vllm:num_requests_running)") == ["0"]
            assert ask("vllm_worker:num_requests_running") == ["7"]

        # On a busy machine, a scrape may outlast its short interval.
        await asyncio.to_thread(eventually_passes, assert_figures, 60)
