"""The endings of `forward`, as each API's client and the history see them."""

import asyncio
import json

import grpc
import pytest

from kvrelay.serving_api.openai_api import DONE
from kvrelay_gateway.routing.load import RequestLoad
from tests.gateway.relay.test_lost_workers import STREAM, add, assert_whole, events_of
from tests.support.front import PATH
from tests.support.grpc_checks import refused

ERROR = b'{"error": {"message": "too long", "code": 400}}'


class Replying:
    """Sends one status and one body. With `breaks`, it fails before it ends the response."""

    def __init__(self, status, content_type, body, breaks=False):
        self.code, self.content_type, self.body, self.breaks = status, content_type, body, breaks

    async def __call__(self, scope, receive, send):
        headers = [(b"content-type", self.content_type)]
        await send({"type": "http.response.start", "status": self.code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": self.breaks})


async def history(front):
    requests = (await front.http.get("/fleet")).json()["requests"]
    return [(request["status"], request["decode_workers"]) for request in requests]


async def test_worker_that_is_lost_after_its_last_event_costs_nothing(front):
    await front.add_worker("d", app=Replying(200, b"text/event-stream", DONE, breaks=True))
    assert (await front.http.post(PATH, json=STREAM)).content == DONE
    assert await history(front) == [(200, ["d"])]


async def test_migration_that_the_next_worker_refuses_ends_with_an_error_event(front):
    first = await add(front, "d1", pause_at=2)
    await front.add_worker("d2", app=Replying(400, b"application/json", ERROR))
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        *_, last, done = await events_of(response, first.server.stop)
    assert last["error"]["message"].endswith("and the next one answered 400.")
    assert (done, await history(front)) == ("[DONE]", [(502, ["d1", "d2"])])


@pytest.mark.parametrize(
    ("status", "content_type", "body"),
    [(400, b"application/json", ERROR), (200, b"text/event-stream", b"data: %s\n\n" % ERROR)],
    ids=["as a status", "as an event"],
)
async def test_grpc_stream_ends_with_its_workers_error(front, status, content_type, body):
    await front.add_worker("d", app=Replying(status, content_type, body))
    call = asyncio.to_thread(list, front.grpc.generate_stream("a"))
    message = json.loads(ERROR)["error"]["message"]
    assert message in await refused(call, grpc.StatusCode.INVALID_ARGUMENT)
    assert await history(front) == [(400, ["d"])]


FULL = b'{"error": {"message": "the queue is full", "code": 503}}'


async def test_full_queue_is_passed_on_only_if_no_worker_takes_the_request(front):
    for name in "d1", "d2":
        await front.add_worker(name, app=Replying(503, b"application/json", FULL))
    response = await front.http.post(PATH, json=STREAM)
    assert (response.status_code, response.content) == (503, FULL)
    assert response.headers["retry-after"] == "1"
    await add(front, "d3", running_requests=50)
    assert (await front.http.post(PATH, json=STREAM)).content.endswith(DONE)
    assert await history(front) == [(200, ["d1", "d2", "d3"]), (503, ["d1", "d2"])]


async def test_stream_moves_past_a_worker_whose_queue_is_full(front):
    first = await add(front, "d1", pause_at=2)
    await front.add_worker("d2", app=Replying(503, b"application/json", FULL))
    await add(front, "d3")
    async with front.http.stream("POST", PATH, json=STREAM) as response:
        assert_whole(await events_of(response, first.server.stop))
    assert await history(front) == [(200, ["d1", "d2", "d3"])]


async def test_batch_that_finds_no_room_after_it_has_begun_is_no_loss(front):
    async def overflow(scope, receive, send):
        scope["relayed"].prefilled()
        if scope["relayed"].start.body == b"late":
            scope["relayed"].respond(200, [(b"content-type", b"application/json")])
        scope["relayed"].refuse_as_overloaded()

    for number in range(4):
        await front.add_worker(f"d{number}", app=overflow)
    for body in b"early", b"late":
        assert (await front.http.post(PATH, content=body)).status_code == 429
    assert [len(workers) for _, workers in await history(front)] == [4, 4]


async def test_batch_tells_of_each_prefill_worker_once_and_not_for_each_prompt(front, monkeypatch):
    async def batch(scope, receive, send):
        for worker_id in "", "", "p", "p":
            scope["relayed"].prefilled(worker_id)
        await Replying(200, b"application/json", b"{}")(scope, receive, send)

    told = []
    monkeypatch.setattr(RequestLoad, "prefilled", lambda _, worker_id: told.append(worker_id))
    await front.add_worker("d", app=batch)
    assert (await front.http.post(PATH, json={})).status_code == 200
    assert told == ["", "p"]


async def test_grpc_call_gets_the_message_of_a_status_that_http_does_not_name(front):
    await front.add_worker("d", app=Replying(499, b"application/json", ERROR))
    call = asyncio.to_thread(front.grpc.generate, "a")
    assert json.loads(ERROR)["error"]["message"] in await refused(call, grpc.StatusCode.INTERNAL)
