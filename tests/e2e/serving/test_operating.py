"""What an operator sees of the shared fleet: metrics, traces, logs and the doctor."""

import contextlib
import json
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import yaml
from click.testing import CliRunner

from harness.meddler import MEDDLER_HOST
from harness.models import story
from harness.processes import KVRELAY, Process, eventually, for_each, run_kvrelay
from kvrelay.cli import doctor
from tests.support.tools import ROOT, run, tool


def stream(fleet, salt, **headers):
    body = {
        "prompt": story(40),
        "cache_salt": salt,
        "max_tokens": 4,
        "temperature": 0,
        "stream": True,
    }
    return fleet.http.post("/v1/completions", json=body, headers=headers).headers[
        "x-kvrelay-request-id"
    ]


def test_every_metric_that_the_dashboard_alerts_chart_and_docs_name_exists(fleet, salt):
    with fleet.counting(pulls=1):
        stream(fleet, salt)
    places = [
        w["metrics_endpoint"].replace(MEDDLER_HOST, "127.0.0.1") for w in fleet.workers().values()
    ]
    places += [f"127.0.0.1:{port}" for port in (fleet.port, fleet.registry_metrics_port)]
    pages = [httpx.get(f"http://{place}/metrics", trust_env=False).text for place in places]
    served = set(re.findall(r"^([\w:]+)[{ ]", "".join(pages), re.M))
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    queries = [
        query["expr"] for query in [*group["rules"], *(t for p in panels for t in p["targets"])]
    ]
    text = " ".join([*queries, (ROOT / "deploy/helm/kvrelay/values.yaml").read_text()])
    named = set(re.findall(r"(?:kvrelay_|vllm:)\w+", text))
    assert len(named) > 15 and named <= served
    labels = re.findall(r'(?:reason|role)="(\w+)"', text)
    assert labels and all(f'="{value}"' in pages[2] for value in labels)
    documented = set(re.findall(r"`(kvrelay_\w+)`", (ROOT / "docs/operations.md").read_text()))
    ours = {
        re.sub("_(bucket|count|sum)$", "", n)
        for n in served
        if re.match("kvrelay(?!.*_created)", n)
    }
    assert documented == ours
    assert 'kvrelay_stage_seconds_count{stage="pull"}' in pages[0] and 'transport="tcp"' in pages[0]
    for page, role in zip(pages, ("decode", "prefill", "gateway"), strict=False):
        series = re.findall("^vllm:.*", page, re.M)
        assert series and all(f'role="{role}"' in line for line in series)


def test_one_trace_spans_every_service_under_the_clients_span(fleet, salt):
    trace, client = secrets.token_hex(16), secrets.token_hex(8)
    # The registry hears only of a handoff that lasts.
    with fleet.counting(pulls=1), ThreadPoolExecutor() as pool, fleet.meddler.fault("hold"):
        pool.submit(stream, fleet, salt, traceparent=f"00-{trace}-{client}-01")
        eventually(lambda: [h["state"] for h in fleet.document()["handoffs"]] == ["claimed"])

    def tree():
        spans = [(service, s) for service, s in fleet.collector.spans if s.trace_id.hex() == trace]
        names = {s.span_id.hex(): s.name for _, s in spans} | {client: "client"}
        return {(service, s.name, names.get(s.parent_span_id.hex())) for service, s in spans}

    stages = "render", "prefill_queue", "prefill", "queue", "pull", "decode"
    expected = {
        ("kvrelay-gateway", "gateway", "client"),
        ("kvrelay-decode", "decode worker", "gateway"),
        *(("kvrelay-decode", stage, "decode worker") for stage in stages),
        ("kvrelay-prefill", "prefill worker", "decode worker"),
        ("kvrelay-registry", "registry.publish", "prefill worker"),
        ("kvrelay-registry", "registry.claim", "prefill worker"),
    }
    with contextlib.suppress(AssertionError):
        eventually(lambda: tree() == expected)
    assert tree() == expected
    for name in "gateway", "decode-1", "prefill-1":
        (line,) = re.findall(rf'{{"time".*"trace_id": ?"{trace}".*', fleet.processes[name].log())
        others = {"decode-1", "prefill-1"} - {name}
        assert others <= set(json.loads(line).values())
        assert json.loads(line).keys() & {"waited_ms", "prefill_queue_ms"}


def test_logs_and_the_timeline_tell_of_a_fallback_under_its_requests_id(fleet, salt):
    gateway = fleet.processes["gateway"]
    with fleet.counting(pull_failed=1), fleet.meddler.fault("cut"):
        request_id = stream(fleet, salt, **{"x-request-id": "job 17"})
    lines = re.findall(rf'{{"time".*"{request_id}".*', fleet.processes["decode-1"].log())
    failure, served = map(json.loads, lines)
    assert (failure["level"], failure["request_id"]) == ("WARNING", request_id)
    assert "a pull from prefill-1 failed" in failure["message"]
    assert (served["status"], served["prefill_ms"] > 0) == (200, True)
    request = fleet.document()["requests"][0]
    failed = [(stage["name"], stage["detail"]) for stage in request["stages"] if stage["failed"]]
    assert (request["id"], failed) == (request_id, [("pull", "pull_failed"), ("local_prefill", "")])
    (line,) = eventually(lambda: re.findall(rf'{{"time".*"{request_id}".*', gateway.log()))
    expected = {"client_request_id": "job 17", "model": "model", "status": 200, "outcome": "ok"}
    expected |= {"decode": "decode-1", "prefill": "prefill-1", "kv": "local", "finish": "length"}
    expected |= {"reason": "pull_failed", "prompt_tokens": 40, "completion_tokens": 4}
    assert json.loads(line).items() >= expected.items()
    assert {"prefill_ms", "pull_ms", "local_prefill_ms", "first_token_ms"} <= set(json.loads(line))


@pytest.mark.slow
def test_doctor_makes_a_trial_pull_and_says_how_to_mend_one_that_fails(fleet, monkeypatch):
    with fleet.counting(pulls=1):
        well = run_kvrelay("doctor", "--port", fleet.port, "--redis-url", fleet.redis.url)
    verdicts = [line.split()[0] for line in well.stdout.splitlines()]
    assert (well.returncode, verdicts) == (0, ["ok", "skip", "ok", "ok", "ok", "ok"]), well.stdout
    assert re.search(
        r"prefill-1 -> decode-1: 128 tokens .* pulled in [\d.,]+ ms over tcp", well.stdout
    )
    monkeypatch.setattr(doctor, "has_engine", lambda: False)  # Importing vLLM again takes seconds.
    with fleet.counting(pull_failed=1), fleet.meddler.fault("cut"):
        ill = CliRunner().invoke(
            doctor.doctor, ["--registry", fleet.registry, "--redis-url", "redis://127.0.0.1:1"]
        )
    assert str(ill.exception) == "2 checks failed"
    assert "FAIL  prefill-1 -> decode-1: pull_failed: decode cannot read from" in ill.output


def test_status_watches_until_it_is_interrupted(fleet, tmp_path):
    command = [*KVRELAY, "status", "--watch", "--port", fleet.port]
    with contextlib.closing(Process(command, tmp_path / "log")) as process:
        process.wait_until(lambda: process.log().count("KV USED") >= 2)


@pytest.mark.slow
def test_grpcurl_works_by_reflection(fleet, plain, salt):
    request = {
        "prompts": ["The capital of France is"],
        "cache_salt": salt,
        "sampling": {"temperature": 0, "max_tokens": 8},
    }
    grpcurl = tool("grpcurl"), "-plaintext"
    assert "kvrelay.v1.GatewayService" in run(*grpcurl, fleet.grpc_address, "list")
    with fleet.counting(pulls=1):
        answer = run(
            *grpcurl,
            "-d",
            json.dumps(request),
            fleet.grpc_address,
            "kvrelay.v1.GatewayService/Generate",
        )
    expected = plain.complete(request["prompts"][0])
    assert json.loads(answer)["choices"][0]["text"] == expected["choices"][0]["text"]


def test_front_end_never_preempts_and_its_engine_still_may(fleet):
    front_end = psutil.Process(fleet.processes["decode-1"].popen.pid)
    assert os.sched_getscheduler(front_end.pid) == os.SCHED_BATCH
    names = dict(for_each(front_end.children(), lambda child: (child.pid, child.name())))
    (engine,) = [pid for pid, name in names.items() if "EngineCor" in name]
    assert os.sched_getscheduler(engine) == os.SCHED_OTHER
