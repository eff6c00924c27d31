"""A real registry, gateway and relay, before a small ASGI application in vLLM's place."""

import asyncio
import contextlib
import json

import grpc
import httpx
import pytest

from kvrelay import Client, rpc
from kvrelay.addresses import LOOPBACK, Address
from kvrelay.tasks import Tasks
from kvrelay.v1 import fleet_pb2, registry_pb2, worker_pb2
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
from kvrelay_gateway.server import open_gateway
from kvrelay_registry.server import open_registry
from kvrelay_worker.front.decode import DecodeService
from kvrelay_worker.front.tally import Tally
from tests.support.grpc_checks import assert_healthy_and_reflective, refused

ANY_PORT = Address(LOOPBACK, 0)
PATH = "/v1/completions"


async def until(check):
    async with asyncio.timeout(10):
        while not check():
            await asyncio.sleep(0.01)


class App:
    """Echoes a request, unless its prompt is "hang", "flood" or "crash"."""

    def __init__(self, name, model):
        self.name, self.model = name, model
        self.bodies = []
        self.disconnects = 0
        self.flooded_bytes = 0

    async def __call__(self, scope, receive, send):
        async def respond(status, content_type, body, more=False):
            headers = [(b"content-type", content_type), (b"x-worker", self.name.encode())]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body, "more_body": more})

        body = (await receive())["body"]
        self.bodies.append(body)
        if scope["path"] == "/v1/models":
            await respond(
                200, b"application/json", json.dumps({"data": [{"id": self.model}]}).encode()
            )
        elif b"hang" in body or b"flood" in body or b"crash" in body:
            chunk = {"id": "1", "model": self.model, "choices": [{"index": 0, "text": "one"}]}
            await respond(
                200, b"text/event-stream", b"data: %s\n\n" % json.dumps(chunk).encode(), True
            )
            if b"crash" in body:
                raise RuntimeError("a crash that the test asked for")
            left = asyncio.ensure_future(receive())
            while b"flood" in body and not left.done():
                await send(
                    {"type": "http.response.body", "body": bytes(1 << 16), "more_body": True}
                )
                self.flooded_bytes += 1 << 16
                await asyncio.sleep(0)
            self.disconnects += (await left)["type"] == "http.disconnect"
        else:
            await respond(418, b"application/octet-stream", body)


class Front:
    async def start(self, stack):
        self._stack, tasks = stack, Tasks()
        registry = await stack.enter_async_context(open_registry(ANY_PORT))
        self.gateway = await stack.enter_async_context(
            open_gateway(registry.address, LOOPBACK, 0, 0, 1)
        )
        stack.push_async_callback(tasks.cancel)
        tasks.spawn(registry.run())
        tasks.spawn(self.gateway.run())
        channel = await stack.enter_async_context(rpc.channel(str(registry.address)))
        self.registry = RegistryServiceStub(channel)
        client = httpx.AsyncClient(
            base_url=f"http://{self.gateway.http_address}", trust_env=False, timeout=20
        )
        self.http = await stack.enter_async_context(client)
        self.grpc = stack.enter_context(Client(str(self.gateway.grpc_address), timeout_s=20))
        return self

    async def add_worker(self, name, model="m", **status):
        app = App(name, model)
        service = DecodeService(app, Tally())
        app.server = rpc.Server(worker_pb2.DESCRIPTOR, add_WorkerServiceServicer_to_server, service)
        self._stack.push_async_callback(app.server.stop)
        endpoint = str(await app.server.start(ANY_PORT))
        worker = fleet_pb2.Worker(
            id=name, incarnation="1", role=fleet_pb2.ROLE_DECODE, endpoint=endpoint, models=[model]
        )
        status = fleet_pb2.WorkerStatus(state=fleet_pb2.WORKER_STATE_READY, **status)
        await self.registry.Join(registry_pb2.JoinRequest(worker=worker, status=status))
        await until(lambda: name in self.gateway.router.fleet.workers)
        return app

    def in_flight(self):
        return sum(view.in_flight for view in self.gateway.router.fleet.workers.values())


@pytest.fixture
async def front():
    async with contextlib.AsyncExitStack() as stack:
        front = await Front().start(stack)
        yield front
        await until(lambda: front.in_flight() == 0)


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
    [("POST", "/v1/load_lora_adapter", 404), ("GET", PATH, 405), ("POST", "/fleet", 405)],
)
async def test_only_listed_routes_are_served(front, method, path, status):
    app = await front.add_worker("d")
    assert (await front.http.request(method, path)).json()["error"]["code"] == status
    assert app.bodies == []


async def test_body_over_the_limit_is_refused(front):
    app = await front.add_worker("d")
    response = await front.http.post(PATH, content=bytes(rpc.MAX_BODY_BYTES + 1))
    assert (response.status_code, app.bodies) == (413, [])
    assert "64 MiB" in response.json()["error"]["message"]


async def test_request_for_a_dead_worker_goes_to_another(front):
    dead, _ = await front.add_worker("d1"), await front.add_worker("d2")
    await dead.server.stop()
    responses = [await front.http.post(PATH, json={}) for _ in range(3)]
    assert {response.headers["x-worker"] for response in responses} == {"d2"}


@pytest.mark.parametrize("prompt", ["hang", "crash"])
async def test_stream_that_loses_its_worker_ends_with_an_error_event(front, prompt):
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


async def test_stream_outlives_its_workers_registry_record(front):
    app = await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": "hang"}):
        await front.registry.Leave(registry_pb2.LeaveRequest(worker_id="d", incarnation="1"))
        await until(lambda: not front.gateway.router.fleet.workers)
        assert (await front.http.get("/ready")).status_code == 503
        assert app.disconnects == 0
    await until(lambda: app.disconnects == 1)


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


async def test_fleet_metrics_and_status_page(front):
    await front.add_worker("d", pulled_blocks=7, fallbacks={"pull_failed": 2})
    await front.http.post(PATH, json={})
    (worker,) = (await front.http.get("/fleet")).json()["workers"]
    assert (worker["id"], worker["role"], worker["state"]) == ("d", "decode", "ready")
    assert (worker["pulled_blocks"], worker["fallbacks"]) == (7, {"pull_failed": 2})
    metrics = (await front.http.get("/metrics")).text
    assert 'kvrelay_fallbacks_total{reason="pull_failed",worker="d"} 2.0' in metrics
    assert f'responses_total{{api="http",route="{PATH}",status="418"}} 1.0' in metrics
    assert (await front.http.get("/")).headers["content-type"].startswith("text/html")


async def test_grpc_server_has_health_checking_and_reflection(front):
    address = str(front.gateway.grpc_address)
    await asyncio.to_thread(assert_healthy_and_reflective, address, "GatewayService")
