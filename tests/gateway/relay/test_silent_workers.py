"""How a gateway tells a hung decode worker from a busy one."""

import asyncio
import contextlib
import re
import sys

import pytest

from harness.processes import Process
from kvrelay.net.network import Network
from kvrelay_gateway.routing.worker_view import Health
from tests.gateway.relay.test_lost_workers import STREAM, add, events_of
from tests.support.front import PATH, until

PEER_TIMEOUT_S = 2
PATIENT = {"max_silence_ms": 60_000}
SSE = [b"content-type", b"text/event-stream"]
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


async def test_wait_for_another_worker_counts_from_the_hung_ones_last_beat(start_front):
    front = await start_front(cluster=Network(peer_timeout_s=4))
    only = await add(front, "d1", pause_at=2, described=PATIENT)

    async def hang():
        only.silent_s = 1  # It stops beating,
        await asyncio.sleep(4)
        only.silent_s = 60  # and ends the call at its next turn.

    async with front.http.stream("POST", PATH, json=STREAM) as response, asyncio.timeout(7.5):
        *_, last, _ = await events_of(response, hang)
    assert "its connection ended, and no other took the stream over" in last["error"]["message"]
    assert (await front.http.get("/ready")).status_code == 503
    assert (await front.http.post(PATH, json=STREAM)).status_code == 503
    only.silent_s = 0
    await until(lambda: front.gateway.fleet.num_usable_decoders())


async def test_busy_front_end_keeps_its_request_and_new_ones_go_elsewhere(front, own_process):
    await front.join("busy", own_process[1], described=PATIENT)
    asked = asyncio.ensure_future(front.http.post(PATH, content=b"5"))
    view = front.gateway.fleet.workers["busy"]
    await until(lambda: view.health is Health.BUSY)
    assert (await front.http.get("/ready")).status_code == 200
    await front.add_worker("loaded", running_requests=50)
    assert (await front.http.post(PATH, json={})).headers["x-worker"] == "loaded"
    assert (await asked).status_code == 200
    await until(lambda: view.health is Health.WELL)  # At its next beat.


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
