"""Only the pins and pulls that last get a task."""

import asyncio

import pytest

from kvrelay_worker.handoff import escorts


@pytest.fixture
async def escorted():
    told = asyncio.Queue()

    async def escort(item, ended):
        told.put_nowait(f"{item} began")
        await ended.wait()
        told.put_nowait(f"{item} ended")

    made = escorts.Escorts(escort)
    yield made, lambda: asyncio.wait_for(told.get(), 10)
    await made.aclose()
    assert told.empty()


async def test_item_that_ends_at_once_gets_no_task_and_each_that_lasts_gets_one(escorted):
    made, told = escorted
    for lasting in "first", "after a pause":
        made.begin("brief")
        made.end("brief")
        await asyncio.to_thread(made.begin, lasting)
        assert await told() == f"{lasting} began"
        made.hurry(lasting)
        await asyncio.to_thread(made.end, lasting)
        assert await told() == f"{lasting} ended"


async def test_item_that_is_hurried_as_it_ends_still_gets_its_task(escorted):
    made, told = escorted
    made.begin("failed")
    made.hurry("failed")
    made.end("failed")
    assert [await told(), await told()] == ["failed began", "failed ended"]
