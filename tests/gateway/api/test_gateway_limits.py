"""Each limit on size that security.md states, at the limit and beyond it, under a cap on memory."""

import asyncio
import contextlib
import gc
import json

import grpc
import pytest
import yaml

from harness.fleet import Fleet
from kvrelay.net import rpc
from kvrelay.serving_api.limits import (
    MAX_BODY_BYTES,
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    MAX_MESSAGE_BYTES,
)
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceStub
from kvrelay_gateway.api import admission
from kvrelay_gateway.api.uvicorn_adapter import Connection
from kvrelay_gateway.routing.target import Request
from tests.gateway.test_forward import history
from tests.support.capped_gateway import MIB, capped_gateway
from tests.support.front import PATH, until
from tests.support.grpc_checks import refused
from tests.support.tools import ROOT

Code = grpc.StatusCode
BUDGET_MIB = 340
ANSWER = b'{"id": "1", "model": "m", "choices": []}'


class Sink:
    """Answers once `is_open` is set, and keeps only the sizes of the bodies."""

    def __init__(self):
        self.sizes, self.is_open = [], asyncio.Event()
        self.is_open.set()

    async def __call__(self, scope, receive, send):
        self.sizes.append(len((await receive())["body"]))
        await self.is_open.wait()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": ANSWER})


@pytest.fixture
async def gateway(front, tmp_path):
    sink = await front.add_worker("d", app=Sink(), max_requests=20_000)
    budget = {"KVRELAY_REQUEST_MEMORY_MIB": str(BUDGET_MIB)}
    async with capped_gateway(front.registry_address, tmp_path, **budget) as gateway:
        gateway.sink = sink
        async with rpc.channel(str(gateway.grpc_address)) as channel:
            gateway.stub = GatewayServiceStub(channel)
            yield gateway
        sink.is_open.set()


def filled(form, item, size_bytes=60 * MIB):
    return form % (item * (size_bytes // len(item)))


def prompt_of(size_bytes):
    return filled(b'{"prompt":"%s"}', b"x", size_bytes - 13)


@pytest.mark.parametrize(
    ("form", "item", "cause"),
    [
        (b"[%s[]]", b"[],", "arrays and objects"),
        pytest.param(b'{"prompt":[%s[]]}', b"[],", "arrays and objects", marks=pytest.mark.slow),
        pytest.param(b'{"a":NaN,"b":[%s0]}', b"0.5,", "not a JSON object", marks=pytest.mark.slow),
        pytest.param(b"%s", b"[", "nested", marks=pytest.mark.slow),
        pytest.param(b'{"model":"%s"}', b"x", "a model's name", marks=pytest.mark.slow),
    ],
)
async def test_large_body_that_would_swell_when_parsed_is_refused(gateway, form, item, cause):
    body = filled(form, item)
    async with gateway.within(growth_mib=100, seconds=20):
        response = await gateway.http.post(PATH, content=body)
    assert (response.status_code, gateway.sink.sizes) == (400, [])
    assert cause in response.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "item"),
    [
        (b'{"prompt":"%s"}', b"x"),
        (b'{"prompt":"%s"}', b'[\\"\\\\'),
        (b'{"prompt":[%s0]}', b"0,"),
        (b'{"cache_salt":"%s"}', b"x"),
        (b'{%s"a":0}', b'"a":0,'),
    ],
)
async def test_largest_body_is_served_within_what_it_is_charged(gateway, form, item):
    body = filled(form, item, MAX_BODY_BYTES - len(form) + 2)
    async with gateway.within(admission.cost_of_body(len(body)) // MIB + 20, seconds=40):
        assert (await gateway.http.post(PATH, content=body)).status_code == 200
    assert gateway.sink.sizes == [len(body)]


@pytest.mark.slow
async def test_body_of_unstated_length_is_refused_at_the_limit(gateway):
    async def chunks():
        for _ in range(2 * MAX_BODY_BYTES // MIB):
            yield bytes(MIB)

    async with gateway.within(growth_mib=100, seconds=30):
        assert (await gateway.http.post(PATH, content=chunks())).status_code == 413


async def offer(gateway, stack, request, count):
    """Sends requests that the worker holds. Returns how many the gateway refused."""
    gateway.sink.is_open.clear()
    lines = []
    for _ in range(count):
        reader, writer = await asyncio.open_connection(*gateway.http_address)
        stack.callback(writer.close)
        writer.write(request)
        await writer.drain()
        lines.append(asyncio.ensure_future(reader.readline()))
        stack.callback(lines[-1].cancel)
    await until(lambda: len(gateway.sink.sizes) + sum(line.done() for line in lines) == count)
    assert all(b" 429 " in line.result() for line in lines if line.done())
    return count - len(gateway.sink.sizes)


def post(body, headers=b""):
    return b"POST /v1/completions HTTP/1.1\r\n%scontent-length: %d\r\n\r\n%s" % (
        headers,
        len(body),
        body,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size_bytes", "count"), [(30 * MIB, 12), (8 * MIB, 45), (MIB, 400), (MIB // 2, 700)]
)
async def test_held_requests_stay_within_the_memory_for_them(gateway, size_bytes, count):
    request = post(prompt_of(size_bytes))
    with contextlib.ExitStack() as stack:
        async with gateway.within(BUDGET_MIB + 30, seconds=60):
            assert 0 < await offer(gateway, stack, request, count) < count


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (b"ab: %s\r\n" % (b"x" * 240) * (MAX_HEADERS - 1), b"200"),
        (b"a:b\r\n" * MAX_HEADERS, b"431"),
        pytest.param(b"ab:cd\r\n" * (MAX_HEADER_BYTES // 8), b"431", marks=pytest.mark.slow),
    ],
    ids=["at both limits", "one too many", "thousands"],
)
async def test_headers_are_bounded_in_number_so_connections_stay_small(gateway, headers, status):
    with contextlib.ExitStack() as stack:
        async with gateway.within(growth_mib=40, seconds=30):
            for _ in range(100):
                reader, writer = await asyncio.open_connection(*gateway.http_address)
                stack.callback(writer.close)
                writer.write(post(b"{}", headers))
                assert (await reader.readline()).split()[1] == status


@pytest.mark.slow
async def test_requests_whose_clients_have_left_are_not_kept_for_a_silent_worker(gateway):
    gateway.sink.silent_s = 1  # It does not beat, so nothing is sent to it.
    async with gateway.within(growth_mib=100, seconds=60):
        for _ in range(25):
            _, writer = await asyncio.open_connection(*gateway.http_address)
            writer.write(post(prompt_of(8 * MIB)))
            await writer.drain()
            await asyncio.sleep(0.1)
            writer.close()


@pytest.mark.parametrize("size_bytes", [1000, 100_000])
async def test_client_that_leaves_is_noticed_whatever_the_size_of_its_body(front, size_bytes):
    """uvicorn stops reading the socket if much of a body comes at once."""
    sink = await front.add_worker("d", app=Sink())
    sink.is_open.clear()
    _, writer = await asyncio.open_connection(*front.gateway.http_address)
    head, body = post(prompt_of(size_bytes)).split(b"\r\n\r\n")
    writer.write(head + b"\r\n\r\n")
    await asyncio.sleep(0.1)
    writer.write(body)
    await until(lambda: sink.sizes)
    assert front.in_flight() == 1
    writer.close()
    await until(lambda: front.in_flight() == 0)


@pytest.fixture
def count_requests():
    """With the garbage collector off, since a busy gateway's runs too seldom to bound memory."""

    def count():
        return sum(type(kept) is Request for kept in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("prompt", ["answered", "hang", "crash"])
async def test_body_is_freed_when_its_request_ends(front, count_requests, prompt):
    await front.add_worker("d")
    async with front.http.stream("POST", PATH, json={"prompt": prompt}) as response:
        await anext(parts := response.aiter_raw())
        assert prompt != "hang" or count_requests() == 1
        await parts.aclose()
    await until(lambda: count_requests() == 0)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["extra_json", "json_schema", "parameters_json"])
async def test_json_within_a_grpc_request_is_never_built_up_in_memory(gateway, field):
    text = filled(b'{"a":[%s[]]}', b"[],", 30 * MIB).decode()
    request = {
        "extra_json": {"extra_json": text},
        "json_schema": {"sampling": {"json_schema": text}},
        "parameters_json": {"tools": [{"parameters_json": text}]},
    }[field]
    async with gateway.within(BUDGET_MIB, seconds=30):
        call = gateway.stub.Chat(pb.ChatRequest(**request))
        assert "arrays and objects" in await refused(call, Code.INVALID_ARGUMENT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size_bytes", "code"),
    [(MAX_BODY_BYTES, Code.INVALID_ARGUMENT), (MAX_MESSAGE_BYTES, Code.RESOURCE_EXHAUSTED)],
)
async def test_grpc_request_over_a_limit_is_refused(gateway, size_bytes, code):
    async with gateway.within(BUDGET_MIB, seconds=30):
        await refused(gateway.stub.Generate(pb.GenerateRequest(prompts=["x" * size_bytes])), code)


@pytest.mark.slow
async def test_million_token_ids_fit_over_grpc(gateway):
    request = pb.GenerateRequest(prompt_token_ids=[{"ids": range(100_000, 1_100_000)}])
    async with gateway.within(growth_mib=100, seconds=30):
        await gateway.stub.Generate(request)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["token ids", "messages"])
async def test_grpc_request_of_very_many_parts_is_refused_before_it_is_json(gateway, kind):
    if kind == "messages":
        request = pb.ChatRequest.FromString(
            pb.ChatRequest(messages=[{}]).SerializeToString() * 2 * MIB
        )
        method = gateway.stub.Chat
    else:
        request = pb.GenerateRequest(prompt_token_ids=[{"ids": [300] * 8 * MIB}])
        method = gateway.stub.Generate
    async with gateway.within(BUDGET_MIB, seconds=30):
        cause = await refused(method(request), Code.INVALID_ARGUMENT)
    assert ("fields" if kind == "messages" else "--request-memory-mib") in cause


@pytest.mark.slow
async def test_small_request_stays_within_what_it_is_charged(gateway):
    count = 900  # Within the usual limit on this process's open files.
    with contextlib.ExitStack() as stack:
        async with gateway.within(count * admission.COST_OF_REQUEST // MIB, seconds=60):
            assert await offer(gateway, stack, post(b"{}"), count) == 0


def test_chart_asks_for_the_memory_that_a_full_gateway_takes():
    values = yaml.safe_load((ROOT / "deploy/helm/kvrelay/values.yaml").read_text())["gateway"]
    asked = values["resources"]["requests"]["memory"]
    asked_mib = int(asked[:-2]) * {"Mi": 1, "Gi": 1024}[asked[-2:]]
    assert values["env"]["KVRELAY_REQUEST_MEMORY_MIB"] == str(admission.DEFAULT_MEMORY_MIB)
    assert asked_mib >= admission.DEFAULT_MEMORY_MIB + 512


async def test_small_body_that_only_vllm_can_read_finds_its_model(front):
    def serving(model):
        async def app(scope, receive, send):
            status = 200 if json.loads((await receive())["body"])["model"] == model else 404
            await send({"type": "http.response.start", "status": status, "headers": []})
            await send({"type": "http.response.body", "body": b""})

        return app

    for number, model in enumerate("aabb"):
        await front.add_worker(f"d{number}", model, serving(model), running_requests=20 * number)
    for model in b"a", b"b", b"c":
        await front.http.post(PATH, content=b'{"model": "%s", "top_p": NaN}' % model)
    assert await history(front) == [(404, ["d0", "d2"]), (200, ["d0", "d2"]), (200, ["d0"])]


async def test_ended_requests_leave_nothing_for_the_collector_which_runs_seldom(front):
    await front.add_worker("d0")
    await front.add_worker("d1", model="full", max_requests=0)
    gc.collect()
    gc.disable()
    try:
        for _ in range(10):
            await front.http.get("/fleet")
            await front.http.post(PATH, json={"model": "m", "prompt": "a"})
            refused = await front.http.post(PATH, json={"model": "full", "prompt": "a"})
            assert refused.status_code == 429
        left = sum(isinstance(found, Connection) for found in gc.get_objects())
    finally:
        gc.enable()
    assert left <= 1


async def test_every_grpc_call_of_a_burst_gets_the_gateways_own_answer(tmp_path):
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        await asyncio.to_thread(fleet.wait_for)
        async with rpc.channel(fleet.grpc_address) as channel:
            generate = GatewayServiceStub(channel).Generate
            await channel.channel_ready()
            # They all arrive before Python takes the first.
            with fleet.processes["gateway"].frozen():
                calls = [
                    generate(pb.GenerateRequest(model="m", prompts=["a"])) for _ in range(6000)
                ]
                await asyncio.sleep(1)
            errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {error.code() for error in errors} == {Code.UNAVAILABLE}
    assert {error.details() for error in errors} == {"No decode worker is ready."}
