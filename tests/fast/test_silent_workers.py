"""How a gateway tells a hung decode worker from a busy one."""

import asyncio
import contextlib
import itertools
import re
import sys
import time

import pytest

from kvrelay.network import Network
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer
from tests.fast.test_lost_workers import STREAM, add, events_of
from tests.support.app_backend import serving
from tests.support.front import PATH, until
from tests.support.processes import Process

PEER_TIMEOUT_S = 2
PATIENT = {"max_silence_ms": 60_000}
SSE = [pb.Header(name=b"content-type", value=b"text/event-stream")]
TOKEN = {"body": b"data: {}\n\n", "journal": b"j"}


@pytest.fixture
async def front(start_front):
    return await start_front(cluster=Network(peer_timeout_s=PEER_TIMEOUT_S))


@pytest.fixture
async def own_process(tmp_path):
    command = [sys.executable, "-m", "tests.support.busy_worker", PEER_TIMEOUT_S]
    with contextlib.closing(Process(command, tmp_path / "log")) as process:
        found = process.wait_until(lambda: re.search(r"serving at (\S+)\n", process.log()), 60)
        yield process, found[1]


class Released(WorkerServiceServicer):
    """Like the first release, it never ends a call. It beats only at the start of the first."""

    def __init__(self, answer):
        self._answer, self._has_beaten = answer, False

    async def Relay(self, requests, context):
        responses = asyncio.Queue()
        if not self._has_beaten:
            self._has_beaten = True
            responses.put_nowait([])

        async def answer(exchange_id):
            async for fields in self._answer():
                responses.put_nowait([pb.Event(exchange_id=exchange_id, **fields)])

        async def read():
            async with asyncio.TaskGroup() as group:
                async for message in requests:
                    for command in message.commands:
                        if command.HasField("start"):
                            group.create_task(answer(command.exchange_id))

        async def write():
            while True:
                await context.write(pb.RelayResponse(events=await responses.get()))

        await until_first(read(), write())


async def test_first_tokens_do_not_hide_the_hung_engine_of_a_released_worker(front):
    async def first_token():
        yield {"status": 200, "headers": SSE}
        yield TOKEN

    async with serving(Released(first_token)) as (_, endpoint):
        await front.join("d", endpoint)
        asked = []
        while not (asked and asked[0].done()):
            assert len(asked) < 12, "the first request outlasted twice the peer timeout"
            asked.append(asyncio.ensure_future(front.http.post(PATH, json=STREAM)))
            await asyncio.sleep(PEER_TIMEOUT_S / 6)
        assert (await front.http.get("/ready")).status_code == 503
        assert all('"error"' in response.text for response in await asyncio.gather(*asked))
        assert (await front.http.get("/ready")).status_code == 503


@pytest.mark.parametrize("length", [1, 1000], ids=["short answers", "a long stream"])
async def test_released_worker_whose_beats_all_ride_with_events_is_alive(front, length):
    until_s = time.monotonic() + 1.5 * PEER_TIMEOUT_S

    async def generate():
        yield {"status": 200, "headers": SSE}
        for _ in itertools.takewhile(lambda _: time.monotonic() < until_s, range(length)):
            yield TOKEN
            await asyncio.sleep(0.02)
        yield {"end": True, "stages": [pb.Stage(name="pull")]}

    async with serving(Released(generate)) as (_, endpoint):
        await front.join("d", endpoint)
        while time.monotonic() < until_s:
            assert "error" not in (await front.http.post(PATH, json=STREAM)).text


async def test_wait_for_another_worker_counts_from_the_hung_ones_last_beat(start_front):
    front = await start_front(cluster=Network(peer_timeout_s=4))
    only = await add(front, "d1", pause_at=2, described=PATIENT)

    async def hang():
        only.silent_s = 1  # It stops beating,
        await asyncio.sleep(4)
        only.silent_s = 60  # and ends the call at its next turn.

    async with front.http.stream("POST", PATH, json=STREAM) as response, asyncio.timeout(7.5):
        *_, last, _ = await events_of(response, hang)
    assert "UNAVAILABLE, and no other took the stream over" in last["error"]["message"]
    assert (await front.http.get("/ready")).status_code == 503
    assert (await front.http.post(PATH, json=STREAM)).status_code == 503
    only.silent_s = 0
    await until(lambda: front.gateway.fleet.num_usable_decoders())


async def test_busy_front_end_keeps_its_request_and_new_ones_go_elsewhere(front, own_process):
    await front.join("busy", own_process[1], described=PATIENT)
    asked = asyncio.ensure_future(front.http.post(PATH, content=b"5"))
    view = front.gateway.fleet.workers["busy"]
    await until(lambda: any(view.doubt()))
    assert (await front.http.get("/ready")).status_code == 200
    await front.add_worker("loaded", running_requests=50)
    assert (await front.http.post(PATH, json={})).headers["x-worker"] == "loaded"
    assert (await asked).status_code == 200
    await until(lambda: not any(view.doubt()))  # At its next beat.


async def test_frozen_process_is_found_by_pings_however_long_it_may_be_silent(front, own_process):
    process, endpoint = own_process
    await front.join("d", endpoint, described=PATIENT)
    assert (await front.http.post(PATH, content=b"0")).status_code == 200
    with process.frozen():
        async with asyncio.timeout(3 * PEER_TIMEOUT_S):
            assert (await front.http.post(PATH, content=b"0")).status_code == 503
        assert (await front.http.get("/ready")).status_code == 503


async def test_front_end_that_is_silent_for_longer_than_it_said_is_lost(front, own_process):
    await front.join("d", own_process[1], described={"max_silence_ms": 3000})
    assert (await front.http.post(PATH, content=b"0")).status_code == 200
    assert (await front.http.post(PATH, content=b"5")).status_code == 503
