"""The load that a gateway hears of, and the workers that it wants for it."""

import asyncio

import pytest

from kvrelay.replay.trace import read_trace
from kvrelay_gateway.monitoring import wanted
from tests.gateway.monitoring.test_monitoring import scrape
from tests.support.paced import join_paced, recent, steady


@pytest.fixture(autouse=True)
def _no_rest(monkeypatch):
    monkeypatch.setattr(wanted, "_MIN_REST_S", 0.05)
    monkeypatch.setattr(wanted, "_REST_FACTOR", 0)
    monkeypatch.setattr(wanted, "_NICENESS", 0)  # Or other tests would starve the replays.


async def workers_wanted(front):
    return (await scrape(front)).by("kvrelay_workers_wanted", "role", model="m")


async def until_wanted(front, prefill, decode):
    async with asyncio.timeout(120):
        while await workers_wanted(front) != {"prefill": prefill, "decode": decode}:
            await asyncio.sleep(0.05)


async def test_it_wants_more_workers_as_soon_as_the_load_needs_them(front):
    await join_paced(front, ["d"], recent(steady(19)))
    await until_wanted(front, 0, 3)


async def test_it_wants_fewer_only_once_it_has_seen_a_whole_window(front, monkeypatch):
    await join_paced(front, ["d1", "d2", "p"])
    for _ in range(5):
        assert await workers_wanted(front) == {"prefill": 1, "decode": 2}
        await asyncio.sleep(0.05)
    monkeypatch.setattr(wanted, "DEFAULT_WINDOW_S", 0.1)
    await until_wanted(front, 0, 1)


async def test_trace_has_the_sizes_and_times_of_a_models_prompts(front):
    await join_paced(front, ["d"], recent(steady(2, seconds=2)))
    reply = await front.http.get("/trace?model=m")
    assert read_trace(reply.text.splitlines()) == steady(2, seconds=2)
    queries = "model=other", "model=m&seconds=nan", "model=m&seconds=3601"
    statuses = [(await front.http.get(f"/trace?{query}")).status_code for query in queries]
    assert statuses == [404, 400, 400]
