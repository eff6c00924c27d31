"""What a gateway counts, logs and says of each model's health."""

import asyncio
import itertools

import pytest
from click.testing import CliRunner

from kvrelay.cli import doctor
from kvrelay.cli.status import status
from kvrelay.scheduling.goals import Goals
from kvrelay.v1.fleet_pb2 import WORKER_STATE_DRAINING
from kvrelay.v1.registry_pb2 import LeaveRequest, WatchWorkersResponse
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_gateway.monitoring.pools import pools_by_model
from kvrelay_gateway.monitoring.traffic import Traffic
from kvrelay_gateway.monitoring.trends import Trends
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_worker.frontend.request.usage_meter import UsageMeter
from tests.gateway.relay.test_lost_workers import IMPATIENT, STREAM, add, events_of
from tests.gateway.routing.test_routing import fleet_of, member
from tests.gateway.test_forward import ERROR, Replying
from tests.support.front import PATH, until
from tests.support.metrics import Scrape


async def scrape(front):
    return Scrape((await front.http.get("/metrics")).text)


async def test_model_that_loses_its_only_decode_worker_is_down_everywhere(front, monkeypatch):
    for model in "a", "b":
        await front.add_worker(f"d-{model}", model)
    await front.registry.Leave(LeaveRequest(worker_id="d-b", incarnation="1"))
    await until(lambda: len(front.gateway.fleet.views()) == 1)

    assert (await front.http.get("/ready")).json() == {"status": "ready", "down": ["b"]}
    assert [(await front.http.get(f"/ready?model={m}")).status_code for m in "ab"] == [200, 503]
    metrics = await scrape(front)
    assert [metrics.sum("kvrelay_model_up", model=model) for model in "ab"] == [1, 0]
    monkeypatch.setattr(doctor, "_machine_checks", lambda _: iter(()))
    shown, checked = [
        await asyncio.to_thread(
            CliRunner().invoke, command, [f"--gateway={front.gateway.http_address}"]
        )
        for command in (status, doctor.doctor)
    ]
    assert shown.output.startswith("b is down: ") and " lost " in shown.output
    assert checked.exit_code and "FAIL  model b: it is down. No decode worker" in checked.output


def test_lost_model_is_missed_for_good_and_a_retired_one_for_a_while():
    now_s = 0
    fleet = Fleet(lambda: now_s)
    members = member("d1", "lost"), member("d2", "retired", state=WORKER_STATE_DRAINING)
    fleet.apply(WatchWorkersResponse(snapshot=True, members=members))
    fleet.apply(WatchWorkersResponse(removed_ids=["d1", "d2"]))
    assert fleet.departures.missed_models() == ["lost", "retired"]
    assert [loss.member.worker.id for loss, _ in fleet.departures.lost()] == ["d1"]
    now_s = 601
    assert (fleet.departures.missed_models(), len(fleet.departures.lost())) == (["lost"], 1)
    now_s = 3601
    assert (fleet.departures.missed_models(), fleet.departures.lost()) == (["lost"], [])


async def test_stream_counts_by_how_it_ends(start_front, access_log):
    front = await start_front(cluster=IMPATIENT)
    only = await add(front, "d1", pause_at=2)
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        await anext(response.aiter_lines())
    await until(access_log)
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        await events_of(response, only.server.stop)
    await front.add_worker("d2", app=Replying(200, b"text/event-stream", b"data: %s\n\n" % ERROR))
    await front.http.post(PATH, json=STREAM)

    counts = (await scrape(front)).by("kvrelay_gateway_responses_total", "status", model="m")
    assert counts == {"499": 1, "502": 1, "400": 1}
    await until(lambda: len(access_log()) == 3)
    left, failed, refused = access_log()
    assert " outcome=left " in left and " outcome=refused " in refused
    assert " status=502 outcome=failed decode=d1" in failed and "was lost mid-answer" in failed
    assert [r["status"] for r in (await front.http.get("/fleet")).json()["failed_requests"]] == [
        502
    ]


async def test_clients_text_is_one_field_of_the_log_and_no_label(start_front, access_log):
    front = await start_front(unlogged_paths="/tokenize")
    await front.add_worker("d")
    body = {"model": 'x" status=200\nforged', "prompt": "a secret"}
    for path in "/tokenize", PATH:
        await front.http.post(path, json=body, headers={"x-request-id": "a outcome=ok"})
    await until(access_log)
    (line,) = access_log()
    assert r'client_request_id="a outcome=ok" api=http model="x\" status=200\nforged" ' in line
    assert "secret" not in line and "forged" not in (await front.http.get("/metrics")).text


def test_moved_stream_is_counted_once_and_timed_from_its_first_arrival():
    traffic, counted = Traffic(512), [None]

    def worker(sent_s, num_past, times_s, is_last):
        def report(usage):
            counted[0] = traffic.count(usage, counted[0], sent_s)
            return True

        usage = PromptUsage(prompt_tokens=100, cached_tokens=32, queued_s=0.25, scheduled_s=0.5)
        meter = UsageMeter(usage, 1, True, report, Goals())
        meter.num_past = num_past
        for at_s in times_s:
            meter.add(0, 1, at_s, at_s, "stop" if is_last and at_s == times_s[-1] else "")
            meter.report_if_due(at_s)

    worker(0, 0, [1, 1.5, 2], is_last=False)
    worker(10, 3, [0.1, 0.2, 0.3, 0.8, 1], is_last=True)
    assert list(traffic.counters.values()) == [100, 32, 5, 100, 32]
    assert +traffic.finish_reasons == {"stop": 1}
    expected = {
        "time_to_first_token_seconds": (1, 1),
        "inter_token_latency_seconds": (4, pytest.approx(1.7)),
        "e2e_request_latency_seconds": (1, 11),
        "request_queue_time_seconds": (1, 0.25),
        "request_generation_tokens": (1, 5),
    }
    assert {
        n: (traffic.histograms[n].count, traffic.histograms[n].sum) for n in expected
    } == expected

    trends = Trends()
    for _ in range(2):
        trends.sample({"m": traffic}, pools_by_model([]))
    figures = trends.document()["models"]["m"]
    assert figures["first_token_p50_ms"] == [1000, None]
    assert figures["token_gap_p99_ms"] == [500, None]


def test_each_answer_is_judged_once_by_its_workers_goals_and_from_its_arrival():
    traffic = Traffic(512)

    def answer(sent_s, gaps_s, goals):
        counted = [None]

        def report(usage):
            counted[0] = traffic.count(usage, counted[0], sent_s)

        meter = UsageMeter(PromptUsage(), 1, True, report, goals)
        for number, at_s in enumerate(itertools.accumulate([0.5, *gaps_s])):
            meter.add(0, 1, at_s, at_s, "stop" * (number == len(gaps_s)))
            meter.report_if_due(at_s)

    goals = Goals(1, 0.1)
    answer(0, [0.05] * 99 + [3], goals)  # One gap in a hundred may be slow.
    answer(0, [0.2, 0.05], goals)
    answer(0.6, [0.05], goals)
    answer(0.6, [], goals)
    answer(0, [0.05], Goals())
    assert (traffic.num_judged, traffic.goals_met) == (4, {"ttft": 2, "itl": 3, "both": 1})
    trends = Trends()
    trends.sample({"m": traffic}, pools_by_model([]))
    assert trends.document()["models"]["m"]["goals_met_percent"] == [25]


def test_requests_wait_until_they_are_prefilled_and_then_in_the_engines_queue():
    decode = member("d")
    decode.status.waiting_sequences = 2
    fleet = fleet_of(decode, member("p"))
    loads = [RequestLoad(fleet, fleet.choose("m")) for _ in range(8)]
    for load in loads[:5]:
        load.prefilled("p")
    pools = pools_by_model(fleet.views())["m"]
    assert (pools.held, pools.num_waiting) == (8, 3 + 2)
