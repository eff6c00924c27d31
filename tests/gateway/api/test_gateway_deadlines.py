"""Each deadline that security.md states for a client, shortened."""

import asyncio
import contextlib

import grpc
import pytest

from kvrelay.net import rpc
from kvrelay.serving_api import limits
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceStub
from tests.support.front import until
from tests.support.grpc_checks import refused

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n"
DEADLINE_S = 1


@pytest.fixture
def connect(start_front, monkeypatch):
    """Starts a gateway with one deadline shortened, and opens a connection to it."""

    @contextlib.asynccontextmanager
    async def connected(deadline, port="http_address"):
        monkeypatch.setattr(limits, deadline, DEADLINE_S)
        front = await start_front()
        reader, writer = await asyncio.open_connection(*getattr(front.gateway, port))
        with contextlib.closing(writer):
            async with asyncio.timeout(8):
                yield front, reader, writer

    return connected


async def drip_until_closed(reader, writer, part):
    """Returns what the gateway sent."""
    received = b""
    with contextlib.suppress(ConnectionError):
        while not reader.at_eof():
            writer.write(part)
            with contextlib.suppress(TimeoutError):
                received += await asyncio.wait_for(reader.read(1 << 16), 0.2)
    return received


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (b"", b""),
        (b"POST /v1/compl", b""),
        (b"GET /health HTTP/1.1\r\nx: ", b"x"),
        (HEALTH, b"\r\n"),
        (HEALTH + b"GET /hea", b""),
        (POST % (1 << 40), b"x"),
    ],
    ids=["nothing", "half a line", "a drip", "blank lines", "half a second one", "a refused body"],
)
async def test_connection_without_a_whole_request_head_is_closed(connect, first, then):
    async with connect("HEAD_DEADLINE_S") as (_, reader, writer):
        writer.write(first)
        await drip_until_closed(reader, writer, then)


async def test_head_deadline_spares_an_idle_connection_and_a_slow_answer(connect):
    async with connect("HEAD_DEADLINE_S") as (front, reader, writer):
        app = await front.add_worker("d")
        writer.write(HEALTH)
        await reader.readuntil(b"}")
        await asyncio.sleep(1.5 * DEADLINE_S)
        writer.write(POST % 6 + b'"hang"')
        await reader.readuntil(b"one")
        await asyncio.sleep(1.5 * DEADLINE_S)
        assert (reader.at_eof(), app.disconnects) == (False, 0)


async def test_idle_connection_is_closed(connect):
    async with connect("IDLE_DEADLINE_S") as (_, reader, writer):
        writer.write(HEALTH)
        assert b" 200 " in await reader.read()


@pytest.mark.parametrize(("deadline", "part"), [("BODY_STALL_S", b""), ("BODY_DEADLINE_S", b"x")])
async def test_body_that_stalls_or_drips_gets_a_408_and_loses_its_connection(
    connect, deadline, part
):
    async with connect(deadline) as (_, reader, writer):
        writer.write(POST % 1000)
        assert b" 408 " in await drip_until_closed(reader, writer, part)


async def test_stream_that_nobody_reads_is_closed_and_a_slowly_read_one_is_not(connect):
    async with connect("UNREAD_DEADLINE_S") as (front, reader, writer):
        app = await front.add_worker("d")
        writer.write(POST % 7 + b'"flood"')
        for _ in range(5):
            await asyncio.sleep(DEADLINE_S / 3)
            await reader.readexactly(8 << 20)
        assert app.disconnects == 0
        await until(lambda: (app.disconnects, front.in_flight()) == (1, 0))


@pytest.mark.parametrize(
    ("deadline", "sent"),
    [
        ("HEAD_DEADLINE_S", b""),
        ("IDLE_DEADLINE_S", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"),
    ],
    ids=["nothing", "no call"],
)
async def test_grpc_connection_that_makes_no_call_is_told_to_go(connect, deadline, sent):
    goaway = b"\x07\0\0\0\0\0"
    async with connect(deadline, "grpc_address") as (_, reader, writer):
        writer.write(sent)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            await reader.readuntil(goaway)


async def test_grpc_call_that_sends_no_request_is_ended(connect):
    async with (
        connect("BODY_DEADLINE_S") as (front, _, _),
        rpc.channel(str(front.gateway.grpc_address)) as channel,
    ):
        call = channel.stream_unary("/kvrelay.v1.GatewayService/Generate")()
        await refused(call, grpc.StatusCode.DEADLINE_EXCEEDED)


@pytest.mark.parametrize("reads_again", [False, True])
async def test_grpc_stream_that_nobody_reads_is_ended(connect, caplog, reads_again):
    async def read_all(call):
        while await call.read() is not grpc.aio.EOF:
            pass

    event = b'data: {"id": "%s", "model": "m", "choices": []}\n\n' % (b"x" * (1 << 16))

    async def flood(scope, receive, send):
        relayed = scope["relayed"]
        relayed.respond(200, [(b"content-type", b"text/event-stream")])
        while not relayed.over.is_set():
            await relayed.write(event)

    async with (
        connect("UNREAD_DEADLINE_S") as (front, _, _),
        rpc.channel(str(front.gateway.grpc_address)) as channel,
    ):
        await front.add_worker("d", app=flood)
        call = GatewayServiceStub(channel).GenerateStream(
            pb.GenerateStreamRequest(request={"prompts": ["a"]})
        )
        await call.read()
        await until(lambda: front.in_flight() == 0)
        if reads_again:
            await refused(read_all(call), grpc.StatusCode.DEADLINE_EXCEEDED)
        call.cancel()
        await asyncio.sleep(0.2)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
