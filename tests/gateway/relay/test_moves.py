"""The steps of a move, between a real gateway and real front ends. No engine is involved."""

import asyncio

import msgspec
import pytest

from kvrelay.serving_api.openai_api import DONE
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL
from kvrelay_worker.frontend import service
from tests.gateway.relay.test_lost_workers import STREAM, assert_whole, events_of
from tests.gateway.test_forward import history
from tests.support.front import PATH, until

MOVES = {"transports": ["tcp"], "moves_requests": True, "lends": True}


@pytest.fixture(autouse=True)
def _quick_asks(monkeypatch):
    monkeypatch.setattr(service, "_LEAVING_INTERVAL_S", 0.02)


class Stepping:
    """Streams the numbers below 6, but none from `limit` on until the test raises that."""

    def __init__(self, name, limit=6, is_ready=True):
        self.name, self.limit, self.is_ready = name, limit, is_ready
        self.starts, self.is_stopped, self.is_movable = [], False, True

    def can_move(self):
        return self.is_movable

    def stop(self):
        self.is_stopped = True

    async def __call__(self, scope, receive, send):
        relayed = scope["relayed"]
        self.starts.append(relayed.start)
        relayed.journal.next_prompt()
        relayed.respond(200, [(b"content-type", b"text/event-stream")])
        await until(lambda: self.is_ready or relayed.over.is_set())
        if relayed.over.is_set():  # As vLLM does when its client has left.
            return
        await relayed.stand_by()
        relayed.departure.began(self)
        for number in range(6):
            await until(lambda number=number: number < self.limit or self.is_stopped)
            if self.is_stopped:
                relayed.departure.ended(self, has_stopped=True)
                return
            choices = [{"index": 0, "text": f"{number} "}]
            chunk = {"id": self.name, "created": 1, "model": "m", "choices": choices}
            await relayed.write(b"data: %s\n\n" % msgspec.json.encode(chunk))
        await relayed.write(DONE, is_last=True)


async def add(front, name, described=MOVES, max_requests=100, **options):
    """The workers are chosen in the order of their names."""
    app, load = Stepping(name, **options), 10 * int(name[1])
    return await front.add_worker(name, "m", app, max_requests, described, running_requests=load)


async def stream(front, old, meanwhile=None):
    """Has the old worker leave after its first event, and asserts that the client gets it all."""

    async def leave():
        old.status.set_role(ROLE_PREFILL)
        if meanwhile:
            await meanwhile()

    async with front.http.stream("POST", PATH, json=STREAM) as response:
        assert_whole(await events_of(response, leave))


async def test_old_worker_generates_until_the_new_one_is_ready(front):
    old, new = await add(front, "d1", limit=1), await add(front, "d2", is_ready=False)

    async def meanwhile():
        await until(lambda: new.starts)
        old.limit = 4
        await asyncio.sleep(0.2)
        assert not old.is_stopped
        new.is_ready = True

    await stream(front, old, meanwhile)
    (start,) = new.starts
    assert (start.stands_by, [lender.peer.id for lender in start.lenders]) == (True, ["d1"])
    assert await history(front) == [(200, ["d1", "d2"])]
    assert (await front.http.get("/fleet")).json()["requests"][0]["error"] == ""


async def test_request_that_ends_first_frees_the_worker_that_stood_by(front):
    old, new = await add(front, "d1", limit=1), await add(front, "d2", is_ready=False)

    async def meanwhile():
        await until(lambda: new.starts)
        old.limit = 6

    await stream(front, old, meanwhile)
    await asyncio.wait_for(until(lambda: new.status.running_requests == 0), 5)
    assert await history(front) == [(200, ["d1"])]


async def test_worker_that_is_full_or_dies_while_it_prepares_costs_nothing(front):
    old = await add(front, "d1", limit=2)
    await add(front, "d2", max_requests=0)
    dying, _ = await add(front, "d3", is_ready=False), await add(front, "d4")

    async def meanwhile():
        await until(lambda: dying.starts)
        await dying.server.stop()

    await stream(front, old, meanwhile)
    assert await history(front) == [(200, ["d1", "d4"])]


async def test_worker_that_stands_by_goes_on_if_the_old_one_dies(front):
    old, new = await add(front, "d1", limit=2), await add(front, "d2", is_ready=False)

    async def meanwhile():
        await until(lambda: new.starts)
        await old.server.stop()
        new.is_ready = True

    await stream(front, old, meanwhile)
    assert (len(new.starts), await history(front)) == (1, [(200, ["d1", "d2"])])


@pytest.mark.parametrize(
    ("described", "is_movable"),
    [
        (MOVES | {"moves_requests": False}, True),
        (MOVES | {"identity": {"weights": "other"}}, True),
        (MOVES, False),
    ],
    ids=["model that cannot move", "other weights", "request cannot continue"],
)
async def test_request_that_nobody_can_take_ends_where_it_is(front, described, is_movable):
    old, new = await add(front, "d1", limit=2), await add(front, "d2", described)
    old.is_movable = is_movable

    async def meanwhile():
        await asyncio.sleep(0.2)
        old.limit = 6

    await stream(front, old, meanwhile)
    assert (new.starts, await history(front)) == ([], [(200, ["d1"])])
