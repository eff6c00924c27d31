"""What a gateway does when a decode worker is lost, silent or full. No engine is involved."""

import asyncio
import gc
import json
import weakref

import grpc
import pytest

from harness.app_backend import AppBackend, serving_meddled
from kvrelay.net.network import Network
from kvrelay.serving_api.limits import MAX_HEADER_BYTES
from kvrelay.serving_api.openai_api import DONE
from kvrelay.v1.fleet_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_READY
from kvrelay.v1.registry_pb2 import HeartbeatRequest, WatchWorkersResponse
from kvrelay_gateway.api.admission import COST_OF_REQUEST, Admission
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.relay.exchange import WINDOW_BYTES
from kvrelay_gateway.relay.losses import Attempt, Losses
from kvrelay_gateway.routing.worker_view import WorkerView
from kvrelay_worker.frontend import service
from kvrelay_worker.frontend.request import relayed_request
from tests.gateway.routing.test_routing import chosen, fleet_of, member
from tests.support.front import PATH, Counting, until
from tests.support.grpc_checks import refused

IMPATIENT = Network(peer_timeout_s=1)
STREAM = {"prompt": ["6"], "stream": True}
# A protobuf field that no journal has.
JOURNAL = b"\xf8\x7f\x01"


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(service, "_BEAT_INTERVAL_S", 0.2)


async def events_of(response, after_first=None):
    events = []
    async for line in response.aiter_lines():
        if line:
            events.append(line[6:] if line.endswith("[DONE]") else json.loads(line[6:]))
            if len(events) == 1 and after_first:
                await after_first()
    return events


def assert_whole(events):
    *chunks, done = events
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "0 1 2 3 4 5 "
    assert ({chunk["id"] for chunk in chunks}, done) == ({"d1"}, "[DONE]")


async def add(front, name, pause_at=None, **options):
    return await front.add_worker(name, app=Counting(name, pause_at), **options)


async def stream_through_five_workers(front, **status):
    """Each of the first four adds an event and stops. Returns the events and the workers."""
    apps = [await add(front, f"d{n}", pause_at=n if n < 5 else None) for n in range(1, 6)]

    async def stop_each():
        for number, app in enumerate(apps[:-1], 1):
            await until(lambda app=app: app.requests or not front.in_flight())
            beat = HeartbeatRequest(worker_id=f"d{number}", incarnation="1", status=status)
            await front.registry.Heartbeat(beat)
            view = front.gateway.fleet.workers[f"d{number}"]
            await until(lambda view=view: view.member.status.state == status["state"])
            await asyncio.sleep(0.05)
            await app.server.stop()

    async with front.http.stream("POST", PATH, json=STREAM) as response:
        return await events_of(response, stop_each), apps


async def test_stream_that_kills_each_worker_after_a_token_gets_only_two(front):
    events, apps = await stream_through_five_workers(front, state=WORKER_STATE_READY)
    assert [app.requests for app in apps] == [1, 1, 0, 0, 0]
    assert "lost 2 workers" in events[-2]["error"]["message"]


async def test_engines_of_one_process_are_one_loss_and_are_tried_last(front):
    described = {"failure_domain": "one process"}
    first = await add(front, "d1", pause_at=2, described=described)
    siblings = [
        await add(front, f"d1-dp{n}", 2, described=described, running_requests=n) for n in (1, 2)
    ]
    async with front.http.stream("POST", PATH, json=STREAM) as response:

        async def lose_the_process():
            await first.server.stop()
            await until(lambda: siblings[0].requests)  # There is no other yet.
            await add(front, "d2", running_requests=9)
            await siblings[0].server.stop()

        assert_whole(await events_of(response, lose_the_process))
    assert siblings[1].requests == 0


def test_gateway_offers_a_prefill_worker_of_another_process_before_a_sibling():
    prefills = [member(f"p{n}", running=n) for n in range(5)]
    for prefill in prefills[:4]:
        prefill.worker.failure_domain = "one process"
    assert chosen(fleet_of(member("d"), *prefills)) == ["d", "p0", "p4", "p1"]


class Dripping(Counting):
    """Takes its time over each event."""

    async def __call__(self, scope, receive, send):
        async def drip(message):
            await asyncio.sleep(0.6 * (b'"text"' in message.get("body", b"")))
            await send(message)

        await super().__call__(scope, receive, drip)


async def test_stream_outlives_two_losses_that_are_far_apart(start_front):
    front = await start_front(cluster=IMPATIENT)
    first = await add(front, "d1", pause_at=1)
    second = await front.add_worker("d2", app=Dripping("d2", 5), running_requests=5)
    await add(front, "d3", running_requests=20)

    async def lose_two():
        await asyncio.sleep(2)  # So that the second's time alone does not clear the request.
        await first.server.stop()
        await asyncio.sleep(3.5)
        await second.server.stop()

    async with front.http.stream("POST", PATH, json=STREAM) as response:
        assert_whole(await events_of(response, lose_two))
    assert second.requests == 1


@pytest.mark.parametrize(
    ("attempts", "fails"),
    [
        ([Attempt(600), Attempt(605)], True),  # Not streamed, it kills at the same point.
        ([Attempt(5), Attempt(600)], False),
        ([Attempt(600, 590), Attempt(120, 0.1)], True),  # It hangs the next after a token.
        ([Attempt(600, 590), Attempt(30, 29)], False),
        ([Attempt(3, lost_prefill_workers=1, prefilled_s=2)], True),
        ([Attempt(600, 590, lost_prefill_workers=1, prefilled_s=2)], False),
        ([Attempt(600, 590)] * 4, True),
    ],
)
def test_request_is_cleared_of_a_loss_only_once_it_is_well_past_that_point(attempts, fails):
    losses = Losses(margin_s=10)
    for attempt in attempts:
        losses.note(WorkerView(member("d")), attempt, was_cut=False)
    assert bool(losses.too_many()) == fails


async def test_stream_moves_from_any_number_of_workers_that_drain(front):
    events, _ = await stream_through_five_workers(front, state=WORKER_STATE_DRAINING)
    assert_whole(events)


async def test_stream_whose_slow_client_loses_its_place_moves_any_number_of_times(
    front, monkeypatch
):
    monkeypatch.setattr("kvrelay_worker.frontend.request.relayed_request._STALL_S", 0)

    async def evict(scope, receive, send):
        evict.calls += 1
        relayed = scope["relayed"]
        relayed.respond(200, [(b"content-type", b"text/event-stream")])
        if evict.calls == 5:
            return await relayed.write(DONE, is_last=True)
        # It shuts the window, and its patience ends before the gateway can credit any of it.
        relayed._send_part(bytes(WINDOW_BYTES), JOURNAL)
        return await relayed.write(b": more\n\n")

    evict.calls = 0
    await front.add_worker("d", app=evict)
    assert (await front.http.post(PATH, json=STREAM)).content == bytes(4 * WINDOW_BYTES) + DONE


async def test_grpc_stream_moves_too(front):
    first, _ = await add(front, "d1", pause_at=2), await add(front, "d2")
    chunks = front.grpc.generate_stream("6")
    start = await asyncio.to_thread(next, chunks)
    await first.server.stop()
    texts = [chunk.choices[0].text for chunk in [start, *await asyncio.to_thread(list, chunks)]]
    assert "".join(texts) == "0 1 2 3 4 5 "


async def test_unstreamed_request_that_loses_its_worker_midway_is_asked_again(front):
    first, _ = await add(front, "d1", pause_at=2), await add(front, "d2")
    asked = asyncio.ensure_future(front.http.post(PATH, json={"prompt": ["3"]}))
    await until(lambda: first.requests)
    await asyncio.sleep(0.05)
    await first.server.stop()
    assert ((await asked).text.count('"d2"'), asked.result().text.count('"d1"')) == (3, 0)


async def test_stream_waits_for_a_worker_that_is_about_to_join(front):
    first = await add(front, "d1", pause_at=2)

    async def replace():
        await first.server.stop()
        await asyncio.sleep(0.3)
        await add(front, "d2")

    async with front.http.stream("POST", PATH, json=STREAM) as response:
        assert_whole(await events_of(response, replace))


async def test_stream_that_no_worker_can_take_ends_with_an_error_event(start_front):
    front = await start_front(cluster=IMPATIENT)
    only = await add(front, "d1", pause_at=2)
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        *_, last, done = await events_of(response, only.server.stop)
    assert (last["error"]["code"], done) == (502, "[DONE]")
    assert "no other took the stream over" in last["error"]["message"]
    assert (await front.http.get("/ready")).status_code == 503


async def test_request_that_breaks_every_worker_is_given_only_two(front):
    async def crash(scope, receive, send):
        crash.calls += 1
        raise RuntimeError("a crash that the test asked for")

    crash.calls = 0
    for number in range(5):
        await front.add_worker(f"d{number}", app=crash)
    assert ((await front.http.post(PATH, json={})).status_code, crash.calls) == (502, 2)


async def test_frozen_engine_loses_its_streams_and_a_busy_one_keeps_them(start_front):
    front = await start_front(cluster=IMPATIENT)
    first, second = await add(front, "d1", pause_at=2), await add(front, "d2")

    async def be_busy_and_then_freeze():
        await asyncio.sleep(1.5)
        assert (first.requests, second.requests) == (1, 0)
        first.silent_s = 60

    async with front.http.stream("POST", PATH, json=STREAM) as response:
        assert_whole(await events_of(response, be_busy_and_then_freeze))
    first.silent_s = 0
    await until(lambda: front.gateway.fleet.workers["d1"].answers)


async def test_error_of_a_dead_engine_never_reaches_the_client(front):
    dead, _ = await front.add_worker("d1"), await front.add_worker("d2")
    dead.is_dead = True
    assert (await front.http.post(PATH, json={})).headers["x-worker"] == "d2"
    assert len(dead.bodies) == 1


async def test_stream_that_outlasts_its_gateways_drain_ends_with_an_error_event(front):
    await add(front, "d1", pause_at=2)
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        *_, last, done = await events_of(response, front.gateway_stack.aclose)
    assert ("shutting down" in last["error"]["message"], done) == (True, "[DONE]")


async def test_client_that_reads_nothing_loses_its_place_on_the_worker(front, monkeypatch):
    monkeypatch.setattr(relayed_request, "_STALL_S", 0.2)
    app = await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": "flood"}):
        await until(lambda: (app.disconnects, app.status.running_requests) == (1, 0))


@pytest.mark.parametrize("full", ["gateway", "workers"])
async def test_overload_gets_a_429_with_retry_after_and_then_passes(start_front, full):
    front = await start_front(max_requests=2 if full == "gateway" else 100)
    for name in "d1", "d2":
        await front.add_worker(name, max_requests=1 if full == "workers" else 100)
    hang = {"prompt": "hang"}
    async with (
        front.http.stream("POST", PATH, json=hang),
        front.http.stream("POST", PATH, json=hang),
    ):
        response = await front.http.post(PATH, json={})
        await refused(
            asyncio.to_thread(front.grpc.generate, "a"), grpc.StatusCode.RESOURCE_EXHAUSTED
        )
        assert (await front.http.get("/v1/models")).status_code == 200
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    await until(lambda: front.in_flight() == 0)
    await asyncio.sleep(0.05)
    assert (await front.http.post(PATH, json={})).status_code == 418


async def test_full_worker_is_passed_over_but_still_takes_a_stream_that_has_begun(front):
    first, full = await add(front, "d1", pause_at=2), await add(front, "d2", max_requests=1)
    with full.status.running():
        async with front.http.stream("POST", PATH, json=STREAM) as response:
            assert (await front.http.post(PATH, json={"prompt": ["1"]})).text.count('"d1"') == 1
            assert_whole(await events_of(response, first.server.stop))


def test_memory_that_requests_take_is_bounded_together():
    admission = Admission(10, 2 * COST_OF_REQUEST + 100)
    for _ in range(2):
        with admission.request([]) as hold, admission.request([]) as hold_another:
            hold(60)
            with pytest.raises(ApiError, match="holds all"):
                hold_another(41)
            hold(59)
            hold_another(41)


async def test_hundreds_of_streams_are_open_at_once(front):
    app = await front.add_worker("d", max_requests=1000)
    request = b'POST /v1/completions HTTP/1.1\r\ncontent-length: 6\r\n\r\n"hang"'
    connections = [await asyncio.open_connection(*front.gateway.http_address) for _ in range(300)]
    for _, writer in connections:
        writer.write(request)
    assert {await reader.readline() for reader, _ in connections} == {b"HTTP/1.1 200 OK\r\n"}
    for _, writer in connections:
        writer.close()
    await until(lambda: app.disconnects == 300)


async def test_limits_refuse_at_once_and_a_million_tokens_fit(front):
    app = await front.add_worker("d")
    deep = await front.http.post(PATH, content=b"[" * 100_000)
    headers = await front.http.post(PATH, json={}, headers={"x": "x" * MAX_HEADER_BYTES})
    reader, writer = await asyncio.open_connection(*front.gateway.http_address)
    writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n")
    assert b" 413 " in await reader.readline()
    writer.close()
    assert (deep.status_code, headers.status_code, app.bodies) == (400, 431, [])
    nested = json.dumps({"a": json.loads("[" * 200 + "]" * 200)})
    call = asyncio.to_thread(front.grpc.generate, "a", extra_json=nested)
    assert "nested" in await refused(call, grpc.StatusCode.INVALID_ARGUMENT)
    million = {"prompt": list(range(100_000, 1_100_000))}
    assert (await front.http.post(PATH, json=million)).json() == million


@pytest.mark.parametrize(("lost_prefills", "status", "told"), [(0, 200, [0, 1]), (1, 502, [0])])
async def test_prefill_and_decode_workers_count_together(front, lost_prefills, status, told):
    seen = []

    def new_app():
        async def app(scope, receive, send):
            seen.append((request := scope["relayed"]).start.lost_workers)
            if len(seen) == 1:
                request.prefilled(lost_workers=lost_prefills)
                request.give_up()
                return
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": b"{}"})

        return app

    for name in "d1", "d2":
        await front.add_worker(name, app=new_app())
    assert ((await front.http.post(PATH, json={})).status_code, seen) == (status, told)


@pytest.mark.parametrize(("cuts", "status"), [(3, 200), (9, 502)])
async def test_worker_that_outlives_a_cut_connection_is_not_lost(front, cuts, status):
    requests = []

    async def app(scope, receive, send):
        requests.append(scope)
        if len(requests) <= cuts:
            meddler.cut_all()
            await asyncio.Future()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"{}"})

    async with serving_meddled(AppBackend(app, 10)) as (_, meddler, endpoint):
        await front.join("d1", endpoint)
        response = await front.http.post(PATH, json={})
    assert (response.status_code, len(requests)) == (status, 4)


async def test_worker_with_a_closed_request_port_is_passed_over_and_named_once(front, caplog):
    async with serving_meddled(AppBackend(Counting("closed"), 10)) as (_, meddler, endpoint):
        meddler.close()
        await front.join("closed", endpoint)
        other = await add(front, "open")
        for _ in range(2):
            assert (await front.http.post(PATH, json=STREAM)).status_code == 200
        await asyncio.sleep(1.2)  # It is dialled again meanwhile.
    assert other.requests == 2
    assert caplog.text.count("cannot send requests to closed: its --request-port") == 1


async def test_dead_worker_is_freed_without_the_collector(front):
    worker = await add(front, "d1")
    assert (await front.http.post(PATH, json=STREAM)).status_code == 200
    fleet = front.gateway.fleet
    view = weakref.ref(fleet.workers["d1"])
    gc.disable()
    try:
        await worker.server.stop()
        await asyncio.sleep(1.2)  # It is dialled again meanwhile.
        fleet.apply(WatchWorkersResponse(removed_ids=["d1"]))
        await until(lambda: view() is None)
    finally:
        gc.enable()
