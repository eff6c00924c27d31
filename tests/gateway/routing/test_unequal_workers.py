"""Workers of one model that differ in their length limit, or in the peers that fail them."""

import json

import pytest

from kvrelay_gateway.routing.prefix import Prefix
from tests.gateway.relay.test_lost_workers import STREAM, add, assert_whole, events_of
from tests.gateway.routing.test_routing import chosen, fleet_of, member
from tests.gateway.test_forward import history
from tests.support.front import PATH


class Limited:
    """Refuses a prompt, which is a number of tokens, that is over its limit."""

    def __init__(self, limit):
        self.limit = limit

    async def __call__(self, scope, receive, send):
        body = (await receive())["body"]
        status = 400 if body and json.loads(body)["prompt"] > self.limit else 200
        card = {"id": "m", "max_model_len": self.limit}
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps({"data": [card]}).encode()})


async def add_limited(front, *limits, tells=True):
    """Each is more loaded than those before it, so they are tried in this order."""
    apps = []
    for limit in limits:
        number = len(front.gateway.fleet.workers)
        options = {"described": {"max_model_len": limit * tells}, "running_requests": 20 * number}
        apps.append(await front.add_worker(f"d{number}", app=Limited(limit), **options))
    return apps


def limit_of(response):
    return response.json()["data"][0]["max_model_len"]


@pytest.mark.parametrize(
    ("tokens", "status", "tried"),
    [(100, 200, ["d0"]), (800, 200, ["d0", "d3"]), (5000, 400, ["d0", "d3"])],
)
async def test_refused_prompt_goes_only_to_workers_with_longer_limits(front, tokens, status, tried):
    await add_limited(front, 512, 512, 256, 4096, 4096)
    response = await front.http.post(PATH, json={"prompt": tokens})
    assert await history(front) == [(status, tried)]
    assert limit_of(response) == (512 if tokens == 100 else 4096)
    assert limit_of(await front.http.get("/v1/models")) == 4096


@pytest.mark.parametrize("first_tells", [True, False])
async def test_limit_that_is_unknown_may_be_the_longer_or_the_shorter(front, first_tells):
    await add_limited(front, 512, 512, tells=first_tells)
    await add_limited(front, 4096, 4096, tells=not first_tells)
    for tokens in 5000, 800:
        await front.http.post(PATH, json={"prompt": tokens})
    assert await history(front) == [(200, ["d0", "d2"]), (400, ["d0", "d2"])]


async def test_client_is_not_blamed_while_the_longer_worker_is_full_or_lost(front):
    _, longer = await add_limited(front, 512, 4096)
    longer.status.closed = True
    assert (await front.http.post(PATH, json={"prompt": 800})).status_code == 429
    await longer.server.stop()
    assert (await front.http.post(PATH, json={"prompt": 800})).status_code == 503


async def test_stream_moves_to_a_worker_that_will_not_cut_it_short(front):
    first = await add(front, "d1", pause_at=2, described={"max_model_len": 4096})
    await add(front, "d2", described={"max_model_len": 512})
    await add(front, "d3", described={"max_model_len": 4096}, running_requests=50)
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        assert_whole(await events_of(response, first.server.stop))
    assert await history(front) == [(200, ["d1", "d3"])]


@pytest.mark.parametrize(
    ("decode_limit", "prompt_bytes", "expected"),
    [
        (4096, 100, ["p1", "p2", "p3"]),
        (4096, 600, ["p2", "p3", "p4"]),
        (4096, 9000, ["p3", "p4", "p2"]),
        (0, 9000, ["p4", "p3", "p2"]),
        (512, 9000, ["p1", "p2", "p3"]),
    ],
)
def test_prefill_workers_that_the_prompt_may_not_fit_come_last(
    decode_limit, prompt_bytes, expected
):
    members = [member("d"), *(member(f"p{n}", running=n) for n in range(1, 5))]
    for one, limit in zip(members, (decode_limit, 512, 1024, 4096, 0), strict=True):
        one.worker.max_model_len = limit
    choice = fleet_of(*members).choose("m", Prefix.of([bytes(prompt_bytes)], ""))
    assert [view.worker.id for view in choice.prefills] == expected


def test_peers_that_a_decode_worker_avoids_come_last_for_it_alone():
    avoiding = member("d1")
    avoiding.status.avoided_peers["p1"] = "pull_failed"
    prefills = [member(f"p{n}", running=n) for n in range(1, 5)]
    assert chosen(fleet_of(avoiding, *prefills)) == ["d1", "p2", "p3", "p4"]
    assert chosen(fleet_of(avoiding, *prefills[:2])) == ["d1", "p2", "p1"]

    avoiding.status.running_requests = 9
    assert chosen(fleet_of(avoiding, member("d2"), *prefills[:2])) == ["d2", "p1", "p2"]
