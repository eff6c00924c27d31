"""The gateway's routes, before a small ASGI application in vLLM's place."""

import asyncio
import json

import grpc
import pytest

from kvrelay import Client
from kvrelay.net import rpc
from kvrelay.serving_api.limits import MAX_BODY_BYTES
from kvrelay.v1 import fleet_pb2, registry_pb2
from kvrelay.v1.gateway_pb2 import ChatRequest
from kvrelay_gateway.api import translate
from kvrelay_gateway.routing.worker_view import Health
from tests.support.front import PATH, until
from tests.support.grpc_checks import assert_healthy_and_reflective, refused


async def test_gateway_is_alive_at_once_and_ready_with_a_decode_worker(front):
    assert (await front.http.get("/health")).status_code == 200
    assert (await front.http.get("/ready")).status_code == 503
    response = await front.http.post(PATH, json={"model": "m"})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"] == {
        "message": "No decode worker is ready.",
        "type": "ServiceUnavailableError",
        "param": None,
        "code": 503,
    }
    await front.add_worker("d")
    assert (await front.http.get("/ready")).status_code == 200


@pytest.mark.parametrize("padding", [0, 6 << 20], ids=["small", "many windows"])
async def test_body_status_and_headers_pass_through_unchanged(front, padding):
    await front.add_worker("d")
    body = b'{ "model":"m", "z": 1.50, "a": "\\u00e9' + b"x" * padding + b'" }'
    response = await front.http.post(PATH, content=body)
    assert (response.status_code, response.headers["x-worker"]) == (418, "d")
    assert response.content == body


async def test_requests_are_routed_by_model_and_all_models_are_listed(front):
    for name, model in ("d1", "a"), ("d2", "b"), ("d3", "b"):
        await front.add_worker(name, model)
    responses = [await front.http.post(PATH, json={"model": model}) for model in "abab"]
    assert [response.headers["x-worker"] for response in responses] == ["d1", "d2", "d1", "d3"]
    assert [card["id"] for card in (await front.http.get("/v1/models")).json()["data"]] == [
        "a",
        "b",
    ]
    assert await asyncio.to_thread(front.grpc.models) == ["a", "b"]


async def test_busy_worker_is_passed_over(front):
    for name in "d1", "d2":
        await front.add_worker(name)
    async with front.http.stream("POST", PATH, json={"prompt": "hang"}) as stream:
        others = {(await front.http.post(PATH, json={})).headers["x-worker"] for _ in range(4)}
        assert (stream.headers["x-worker"], others) == ("d1", {"d2"})


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/sleep", 403), ("POST", "/v1/x", 404), ("GET", PATH, 405), ("POST", "/fleet", 405)],
)
async def test_only_listed_routes_are_served(front, method, path, status):
    app = await front.add_worker("d")
    assert (await front.http.request(method, path)).json()["error"]["code"] == status
    assert app.bodies == []


async def test_body_over_the_limit_is_refused(front):
    app = await front.add_worker("d")
    response = await front.http.post(PATH, content=bytes(MAX_BODY_BYTES + 1))
    assert (response.status_code, app.bodies) == (413, [])
    assert "64 MiB" in response.json()["error"]["message"]


async def test_request_for_a_dead_worker_goes_to_another(front):
    dead, _ = await front.add_worker("d1"), await front.add_worker("d2")
    await dead.server.stop()
    responses = [await front.http.post(PATH, json={}) for _ in range(3)]
    assert {response.headers["x-worker"] for response in responses} == {"d2"}


@pytest.mark.parametrize("prompt", ["hang", "crash"])
async def test_stream_without_a_journal_that_loses_its_worker_ends_with_an_error_event(
    front, prompt
):
    app = await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": prompt}) as response:
        if prompt == "hang":
            await app.server.stop()
        *_, error, done = [line async for line in response.aiter_lines() if line]
    assert (json.loads(error[6:])["error"]["code"], done) == (502, "data: [DONE]")


async def test_grpc_stream_that_loses_its_worker_ends_as_unavailable(front):
    app = await front.add_worker("d")
    chunks = front.grpc.generate_stream("hang")
    assert (await asyncio.to_thread(next, chunks)).choices[0].text == "one"
    await app.server.stop()
    await refused(asyncio.to_thread(list, chunks), grpc.StatusCode.UNAVAILABLE)


async def test_worker_that_answers_outlives_its_registry_record(front):
    app = await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": "hang"}):
        await front.registry.Leave(registry_pb2.LeaveRequest(worker_id="d", incarnation="1"))
        await until(lambda: not front.gateway.fleet.workers)
        assert (await front.http.get("/ready")).status_code == 200
        assert (await front.http.post(PATH, json={})).status_code == 418
        assert app.disconnects == 0
    await until(lambda: app.disconnects == 1)


async def test_worker_that_turns_to_prefill_keeps_its_streams_and_is_not_held_in_doubt(front):
    app = await front.add_worker("d")
    view = front.gateway.fleet.workers["d"]

    async def become(role):
        status = {"state": fleet_pb2.WORKER_STATE_READY, "role": role}
        beat = registry_pb2.HeartbeatRequest(worker_id="d", incarnation="1", status=status)
        await front.registry.Heartbeat(beat)
        await until(lambda: view.role == role)

    async with front.http.stream("POST", PATH, json={"prompt": "hang"}):
        await become(fleet_pb2.ROLE_PREFILL)
        await until(lambda: view.answers is None)
        assert (await front.http.post(PATH, json={})).status_code == 503
        assert app.disconnects == 0
    await until(lambda: app.disconnects == 1)
    await asyncio.sleep(0.1)  # For the relay stream to end.
    assert view.health is Health.WELL
    await become(fleet_pb2.ROLE_DECODE)
    assert (await front.http.post(PATH, json={})).status_code == 418


async def test_cancelled_grpc_call_reaches_the_worker_as_a_disconnect(front):
    app = await front.add_worker("d")
    chunks = front.grpc.generate_stream("hang")
    await asyncio.to_thread(next, chunks)
    chunks.close()
    await until(lambda: app.disconnects == 1)
    with Client(str(front.gateway.grpc_address), timeout_s=1) as impatient:
        await refused(
            asyncio.to_thread(impatient.generate, "hang"), grpc.StatusCode.DEADLINE_EXCEEDED
        )
    await until(lambda: app.disconnects == 2)


async def test_client_that_reads_nothing_holds_up_only_its_own_request(front):
    app = await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": "flood"}):
        sent = None
        while sent != app.flooded_bytes:
            sent = app.flooded_bytes
            assert sent < 64 << 20  # No more than the sockets' own buffers.
            for _ in range(20):
                assert (await front.http.post(PATH, json={})).status_code == 418
    await until(lambda: app.disconnects == 1)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "Set either"),
        (["text", [1, 2]], {}, "Set either"),
        ("a", {"extra_json": "[1]"}, "`extra_json` is not a JSON object"),
        ("a", {"stream": True}, "may not set `stream`"),
        ("a", {"seed": 1, "extra_json": '{"seed": 2}'}, "may not set `seed`"),
        ("a", {"json_schema": "{"}, "`json_schema` is not a JSON object"),
        ("a", {"top_p": float("nan")}, "`top_p` must be a finite number"),
    ],
)
async def test_bad_grpc_request_is_refused_with_its_cause(front, prompt, options, cause):
    call = asyncio.to_thread(front.grpc.generate, prompt, **options)
    assert cause in await refused(call, grpc.StatusCode.INVALID_ARGUMENT)


@pytest.mark.parametrize(
    ("extra", "added"),
    [
        (" { } ", {}),
        (' {"a": [1, {"seed": 2}], "é": null}\n', {"a": [1, {"seed": 2}], "é": None}),
        ('{"stream_options": {}}', {"stream_options": {}}),
    ],
)
def test_json_in_a_grpc_request_joins_the_body(extra, added):
    tools = [{"name": "a", "parameters_json": "{}"}, {"name": "b", "parameters_json": '{"x": 1}'}]
    sampling = {"seed": 1, "json_schema": "{}"}
    request = ChatRequest(extra_json=extra, tools=tools, sampling=sampling)
    body = translate.chat_body(request, stream=True)
    functions = [{"name": "a"}, {"name": "b", "parameters": {"x": 1}}]
    assert body.count(b"stream_options") == 1
    assert json.loads(body) == {
        "seed": 1,
        "structured_outputs": {"json": {}},
        "messages": [],
        "tools": [{"type": "function", "function": function} for function in functions],
        "stream": True,
        "stream_options": {"include_usage": True},
        **added,
    }


@pytest.mark.parametrize(
    "raw", [b"\xff", b"\xff" * (1 << 16), b"\x22\x7f" + bytes(1 << 16)], ids=len
)
async def test_malformed_grpc_request_is_the_clients_error(front, raw):
    async with rpc.channel(str(front.gateway.grpc_address)) as channel:
        call = channel.unary_unary("/kvrelay.v1.GatewayService/Generate")(raw)
        assert "malformed" in await refused(call, grpc.StatusCode.INVALID_ARGUMENT)


async def test_fleet_metrics_and_status_page(front):
    await front.add_worker("d", pulled_blocks=7, fallbacks={"pull_failed": 2})
    await front.http.post(PATH, json={})
    (worker,) = (await front.http.get("/fleet")).json()["workers"]
    assert (worker["id"], worker["role"], worker["state"]) == ("d", "decode", "ready")
    assert (worker["pulled_blocks"], worker["fallbacks"]) == (7, {"pull_failed": 2})
    metrics = (await front.http.get("/metrics")).text
    assert 'kvrelay_fallbacks_total{model="m",reason="pull_failed",worker="d"} 2.0' in metrics
    assert f'responses_total{{api="http",model="m",route="{PATH}",status="418"}} 1.0' in metrics
    assert (await front.http.get("/")).headers["content-type"].startswith("text/html")


async def test_grpc_server_has_health_checking_and_reflection(front):
    address = str(front.gateway.grpc_address)
    await asyncio.to_thread(assert_healthy_and_reflective, address, "GatewayService")


@pytest.mark.slow
async def test_idle_connection_outlasts_the_usual_five_seconds(front):
    reader, writer = await asyncio.open_connection(*front.gateway.http_address)
    for pause_s in 6, 0:
        writer.write(b"GET /health HTTP/1.1\r\n\r\n")
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
        await asyncio.sleep(pause_s)
    writer.close()
