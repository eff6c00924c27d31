"""The alert rules under promtool, and the scrape configuration under a real Prometheus."""

import asyncio
import contextlib
import shutil

import httpx
import pytest
import yaml
from prometheus_client import CollectorRegistry, Gauge

from harness.processes import Process, free_port
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import Network
from kvrelay.telemetry.metrics import serving_metrics
from tests.support.tools import ROOT, run, tool

pytestmark = pytest.mark.slow

WELL = {
    'up{job="kvrelay-gateway",instance="g"}': "1x30",
    'kvrelay_gateway_requests{job="kvrelay-gateway",instance="g"}': "0x30",
    'kvrelay_gateway_registry_up{instance="g"}': "1x30",
    'kvrelay_gateway_decode_workers{instance="g"}': "1x30",
    'kvrelay_model_up{model="a"}': "1x30",
    'kvrelay_model_up{model="b"}': "1x30",
    'kvrelay_model_healthy{model="b"}': "1x30",
    'kvrelay_model_lost_workers{model="b"}': "0x17 1x1 0x12",
    'kvrelay_gateway_responses_total{model="a",status="200"}': "0+100000x30",
    'kvrelay_gateway_responses_total{model="b",status="200"}': "0+10x30",
    'kvrelay_gateway_responses_total{model="b",status="499"}': "0+10x30",
    'kvrelay_goals_judged_total{model="b"}': "0+100x30",
    'kvrelay_goals_met_total{model="b",goal="both"}': "0+95x30",
    'up{job="another team",instance="x"}': "0x30",
}
RISING = "0+60x30"
# For each alert, the series that differ from a well fleet's. They must ring it, and no other.
TROUBLES = [
    (None, {}),
    ("ModelIsDown", {f'kvrelay_model_{kind}{{model="b"}}': "0x30" for kind in ("up", "healthy")}),
    ("ModelIsDegraded", {'kvrelay_model_healthy{model="b"}': "0x30"}),
    ("WorkersAreLost", {'kvrelay_model_lost_workers{model="b"}': "98x30"}),
    ("RegistryIsLost", {'kvrelay_gateway_registry_up{instance="g"}': "0x30"}),
    ("TargetIsLost", {'up{job="kvrelay-worker",instance="w"}': "0x30"}),
    (
        "TargetIsLost",
        {'up{job="pods",instance="r"}': "1 0x29"}
        | {'kvrelay_registry_workers{job="pods",instance="r"}': "2 stale"},
    ),
    ("NoGatewayIsScraped", {'kvrelay_gateway_requests{job="kvrelay-gateway",instance="g"}': "_"}),
    ("NoDecodeWorker", {'kvrelay_gateway_decode_workers{instance="g"}': "0x30"}),
    ("RequestsFail", {'kvrelay_gateway_responses_total{model="b",status="502"}': "0+1x30"}),
    ("RequestsFail", {'kvrelay_gateway_responses_total{status="429"}': RISING}),
    ("BlocksAreDamaged", {'kvrelay_fallbacks_total{reason="checksum_mismatch"}': "0x15 1x15"}),
    ("HandoffsFail", {'kvrelay_fallbacks_total{reason="pull_failed"}': RISING}),
    ("StreamsCannotMove", {'kvrelay_migrations_total{reason="diverged"}': RISING}),
    ("GoalsAreMissed", {'kvrelay_goals_met_total{model="b",goal="both"}': "0+80x30"}),
    ("PinsPileUp", {"kvrelay_pinned_blocks": "6x30", "kvrelay_total_blocks": "10x30"}),
    ("StoreIsDown", {"kvrelay_registry_store_up": "0x30"}),
]


def test_each_trouble_rings_its_alert_and_no_other(tmp_path):
    rules = ROOT / "deploy/alerts.yaml"
    (group,) = yaml.safe_load(rules.read_text())["groups"]
    assert {r["alert"] for r in group["rules"]} == {f"Kvrelay{n}" for n, _ in TROUBLES if n}
    ringing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
    tests = []
    for name, series in TROUBLES:
        expected = [{"labels": f'{{alertname="Kvrelay{name}"}}', "value": 1}] if name else []
        inputs = [{"series": key, "values": values} for key, values in (WELL | series).items()]
        checks = [ringing | {"exp_samples": expected}]
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": checks})
    (tmp_path / "tests.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(rules)], "tests": tests})
    )
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", tmp_path / "tests.yaml")


async def test_prometheus_finds_the_workers_and_scrapes_without_a_key(start_front, tmp_path):
    front, registry, port = (
        await start_front(public=Network(("key",))),
        CollectorRegistry(),
        free_port(),
    )
    Gauge("vllm:num_requests_running", "An engine's own.", registry=registry).set(7)
    with contextlib.ExitStack() as stack:
        worker = (
            f"{LOOPBACK}:{stack.enter_context(serving_metrics(Address(LOOPBACK, 0), registry))}"
        )
        await front.add_worker("d", described={"metrics_endpoint": worker})
        config = (ROOT / "deploy/prometheus.yaml").read_text().replace("15s", "1s")
        config = config.replace("gateway:8000", str(front.gateway.http_address))
        (tmp_path / "config.yaml").write_text(config.replace('"registry:9100"', ""))
        shutil.copy(ROOT / "deploy/alerts.yaml", tmp_path)
        command = [tool("prometheus"), f"--config.file={tmp_path}/config.yaml"]
        command += [f"--web.listen-address={LOOPBACK}:{port}", f"--storage.tsdb.path={tmp_path}/db"]
        server = stack.enter_context(contextlib.closing(Process(command, tmp_path / "log")))

        def series():
            query = {"query": '{__name__=~".*num_requests_running|kvrelay_gateway_registry_up"}'}
            with contextlib.suppress(httpx.TransportError, ValueError):
                answer = httpx.get(
                    f"http://{LOOPBACK}:{port}/api/v1/query", params=query, trust_env=False
                )
                found = answer.json()["data"]["result"]
                return len(found) == 3 and {s["metric"]["__name__"]: s["value"][1] for s in found}

        assert await asyncio.to_thread(server.wait_until, series, 60) == {
            "vllm:num_requests_running": "0",
            "vllm_worker:num_requests_running": "7",
            "kvrelay_gateway_registry_up": "1",
        }
