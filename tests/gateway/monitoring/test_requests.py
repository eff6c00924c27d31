"""Why a request was slow: by its id, in the log and in the trace."""

import asyncio
import contextlib
import json
import tracemalloc

import pytest

from kvrelay.serving_api import routes
from kvrelay.telemetry import tracing
from kvrelay.v1.worker_pb2 import Event, PromptUsage, Stage
from kvrelay_gateway.monitoring import request_log
from kvrelay_gateway.monitoring.history import HistoryEntry
from kvrelay_gateway.monitoring.record import TimedStage, waiting_and_computing_ms
from tests.gateway.monitoring.test_health import monitor_of
from tests.gateway.routing.test_routing import member
from tests.gateway.test_forward import Replying
from tests.support.collector import Collector
from tests.support.front import PATH, until

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
HEADERS = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "x-request-id": "job 17"}
STAGES_MS = {"render": 1, "prefill_queue": 40, "prefill": 5, "queue": 2, "pull": 3, "decode": 9}
TCP = {"transports": ["tcp"]}


class Staged:
    """Takes as long as the body's `stages_ms`, and reports them as a worker does.

    With `stalls_after`, it streams that many tokens, and then no more.
    """

    async def __call__(self, scope, receive, send):
        body = json.loads((await receive())["body"])
        request = scope["relayed"]
        usage = PromptUsage(prompt_tokens=300, generated_tokens=[1], ttft_goal_s=2)
        if "stalls_after" in body:
            request.respond(200, [(b"content-type", b"text/event-stream")])
            if body["stalls_after"]:
                usage.scheduled_s = usage.first_token_s = 0.02
                await asyncio.sleep(0.02)
                request.report_usage(usage)
            await request.write(b"data: {}\n\n")
            await receive()
            return
        stages = []
        end_ms = 0
        for name, ms in body.get("stages_ms", STAGES_MS).items():
            peer = request.start.prefill_peers[0].id if name.startswith("prefill") else ""
            detail = "local" if name == "pull" else peer
            stages.append(
                Stage(name=name, start_ms=end_ms, duration_ms=ms, detail=detail, peer=peer)
            )
            end_ms += ms
        await asyncio.sleep(end_ms / 1000)
        usage.first_token_s = stages[-1].start_ms / 1000
        usage.generated_tokens[:], usage.finish_reasons[:] = [20], ["stop"]
        usage.gap_counts[:] = [0, 18, 1, *[0] * 17]
        request.report_usage(usage)
        request.timeline.stages = stages
        request.timeline.close = lambda: None
        await Replying(200, b"application/json", b"{}")(scope, receive, send)


async def add_pair(front):
    app = await front.add_worker("d1", app=Staged(), described=TCP)
    await front.join("p1", app.endpoint, described=TCP, role="ROLE_PREFILL")


async def find(front, wanted):
    return (await front.http.get("/requests", params={"id": wanted})).json()["requests"]


async def test_lookup_log_and_span_name_both_workers_and_tell_waiting_from_computing(
    front, access_log, monkeypatch
):
    await add_pair(front)
    with contextlib.closing(Collector()) as collector:
        monkeypatch.setenv(tracing.ENDPOINT_VARIABLE, collector.url)
        with tracing.exporting("gateway"):
            response = await front.http.post(PATH, json={}, headers=HEADERS)
    request_id = response.headers["x-kvrelay-request-id"]
    (row,) = await find(front, request_id)
    assert await find(front, "job 17") == await find(front, TRACE) == [row]
    assert (row["prefill_workers"], row["decode_workers"]) == (["p1"], ["d1"])
    assert row["waiting_ms"] == pytest.approx(row["gateway_ms"] + 42, abs=0.5)
    assert row["computing_ms"] == pytest.approx(18, abs=0.5)

    expected = {"request_id": request_id, "decode": "d1", "prefill": "p1", "prefill_queue_ms": 40.0}
    expected |= {name: row[name] for name in ("waiting_ms", "computing_ms")}
    (line,) = access_log()
    assert {f"{k}={v}" for k, v in expected.items()} | {f"trace_id={TRACE}"} <= set(line.split())
    (span,) = (span for _, span in collector.spans if span.name == "gateway")
    given = {a.key: a.value.string_value or a.value.double_value for a in span.attributes}
    assert {name: given[f"kvrelay.{name}"] for name in expected} == expected
    statuses = [(await front.http.get(f"/requests?id={id}")).status_code for id in ("", "other")]
    assert statuses == [400, 404]


async def test_stuck_requests_are_listed_and_one_whose_client_left_still_has_stages(front):
    await add_pair(front)
    async with contextlib.AsyncExitStack() as stack:
        for num_tokens in 1, 0:
            stream = front.http.stream("POST", PATH, json={"stalls_after": num_tokens})
            lines = (await stack.enter_async_context(stream)).aiter_lines()
            stack.push_async_callback(lines.aclose)
            await anext(lines)
        begun, waiting = (await front.http.get("/fleet")).json()["running_requests"]
        assert (waiting["decode_workers"], waiting["offered_prefill_worker"]) == (["d1"], "p1")
        assert "first_token_ms" not in waiting and begun["silent_ms"] > waiting["silent_ms"]
        assert [row["outcome"] for row in await find(front, begun["id"])] == ["running"]
    await until(lambda: front.in_flight() == 0)
    (row,) = await find(front, begun["id"])
    assert (row["outcome"], row["waiting_ms"] >= 20) == ("left", True)
    assert (await front.http.get("/fleet")).json()["total_running_requests"] == 0


async def test_beam_search_counts_as_its_answer_does_and_is_judged_once(front):
    async def beams(scope, receive, send):
        for index, step in enumerate([0, 1, 1, 2, 2, 3, 3]):
            usage = PromptUsage(index=index, prompt_tokens=147 + step, max_tokens=1, ttft_goal_s=2)
            usage.generated_tokens[:], usage.finish_reasons[:] = [1], ["length"]
            usage.queued_s, usage.first_token_s = step, step + 0.9
            usage.is_beam_step = step > 0
            scope["relayed"].report_usage(usage)
        body = b'{"usage": {"prompt_tokens": 147, "completion_tokens": 8}}'
        await Replying(200, b"application/json", body)(scope, receive, send)

    await front.add_worker("d", app=lambda *call: beams(*call))
    await front.http.post(PATH, json={})
    fleet = (await front.http.get("/fleet")).json()
    assert [(r["prompt_tokens"], r["completion_tokens"]) for r in fleet["requests"]] == [(147, 8)]
    minute = fleet["models"][0]["last_minute"]
    assert (minute["judged"], minute["met_both"]) == (1, 1)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([("queue", 0, 10), ("queue", 0, 30), ("prefill", 10, 5), ("decode", 12, 8)], (20, 10)),
        ([("prefill", 0, 50, "", True), ("local_prefill", 50, 7, "", True)], (50, 7)),
    ],
    ids=["prompts side by side", "a fallback"],
)
def test_time_counts_once_and_is_waiting_unless_something_is_computed(stages, expected):
    assert waiting_and_computing_ms([TimedStage(*stage) for stage in stages]) == expected


def test_slowest_outlast_a_flood_but_not_their_ten_minutes(monkeypatch):
    monkeypatch.setattr(request_log, "NUM_REMEMBERED", 50)
    now_s = 0
    log = request_log.RequestLog(lambda: now_s)

    def add(name, duration_ms, first_token_ms):
        record = HistoryEntry("http", PATH, [], name).record()
        record.duration_ms, record.first_token_ms = duration_ms, first_token_ms
        log.add(record)

    add("long", 90_000, 10)
    add("late", 6000, 5900)
    for now_s in range(600):
        add(f"chatty {now_s}", 20_000, 50)
    slowest = [record.id for record in log.document()["slowest_requests"]]
    assert (slowest[0], slowest[-1], len(slowest) <= 10) == ("long", "late", True)
    assert len(log.find("late")) == 1
    now_s = 660
    assert log.find("late") == []


def test_remembered_request_keeps_little_of_what_its_client_and_worker_sent():
    monitor = monitor_of(member("d"))
    end = Event.End(stages=[Stage(name=name, duration_ms=ms) for name, ms in STAGES_MS.items()])
    tracemalloc.start()
    for number in range(200):
        headers = [(b"x-request-id", bytes(50_000))]
        with monitor.request("http", routes.relayed(PATH), headers, f"{number}") as entry:
            entry.named_model, entry.stages = "x" * (50_000 + number), end.stages
    size_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(monitor.requests.find("0")) == 1 and size_bytes / 200 < 1600


def test_remembered_request_is_found_as_it_was_recorded():
    entry = HistoryEntry("http", PATH, [(b"x-request-id", b"caf\xe9")], "1")
    entry.stages = [Stage(name="prefill", duration_ms=2.5, detail="why", failed=True, peer="p")]
    log, record = request_log.RequestLog(), entry.record()
    record.outcome = "refused"  # So that only the list of the latest has it.
    log.add(record)
    assert log.find("café") == log.document()["requests"] == [record]
    assert log.find("caf") == log.find("\ud800") == []
