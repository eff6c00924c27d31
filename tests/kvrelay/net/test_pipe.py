"""Pipes between a gRPC service and its callers, on real sockets."""

import array
import asyncio
import contextlib
import socket
import struct
import zlib
from dataclasses import replace
from types import SimpleNamespace

import grpc
import psutil
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import free_port
from kvrelay.cli.trial import relay_once
from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import Network, cluster_network
from kvrelay.net.outbox import MAX_BATCH_BYTES, Outbox, let_it_leave
from kvrelay.net.pipe import NoPipe, PipeServer, dial
from kvrelay.net.tls import ssl_context
from kvrelay.serving_api.limits import MAX_MESSAGE_BYTES
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc as stubs
from tests.support.front import until

TOKEN = cluster_network("this-fleet's-own-secret")
SO_ATTACH_FILTER = 26


class Echo(stubs.WorkerServiceServicer):
    def __init__(self, network):
        self.pipes, self.num_open = PipeServer(network), 0

    async def Relay(self, request, context):
        async with self.pipes.offer(context, pb.RelayResponse, BytesValue) as pipe:
            self.num_open += 1
            try:
                await pipe.read(pipe.write)
            finally:
                self.num_open -= 1


@contextlib.asynccontextmanager
async def echoing(network=rpc.OPEN):
    echo, port = Echo(network), free_port()
    server = rpc.Server(pb.DESCRIPTOR, stubs.add_WorkerServiceServicer_to_server, echo, network)
    endpoint = str(await server.start(Address(LOOPBACK, 0)))
    async with (
        asyncio.timeout(20),
        echo.pipes.listening(Address(LOOPBACK, port)),
        rpc.channel(endpoint, network) as channel,
    ):

        def call():
            return stubs.WorkerServiceStub(channel).Relay(pb.RelayRequest())

        def connect(host=LOOPBACK):
            return dial(call(), f"{host}:1", network, BytesValue)

        try:
            yield SimpleNamespace(echo=echo, server=server, port=port, call=call, dial=connect)
        finally:
            await server.stop()


async def next_values(pipe, count):
    """What the pipe reads until it has that many messages, or ends."""
    values, enough = [], asyncio.Event()

    def take(message):
        values.append(message.value)
        if len(values) == count:
            enough.set()

    await until_first(pipe.read(take), enough.wait())
    return values


async def round_trip(pipe, value=b"hello"):
    pipe.write(BytesValue(value=value))
    is_same = await next_values(pipe, 1) == [value]
    assert is_same


def drop_packets_to(pipe):
    drop_all = array.array("Q", [0x06])  # One BPF instruction: return 0.
    program = struct.pack("HP", 1, drop_all.buffer_info()[0])
    pipe._transport.get_extra_info("socket").setsockopt(
        socket.SOL_SOCKET, SO_ATTACH_FILTER, program
    )


async def is_hung_up_on(port, sent, **options):
    try:
        reader, writer = await asyncio.open_connection(LOOPBACK, port, **options)
        with contextlib.closing(writer):
            writer.write(sent)
            return await reader.read(1) == b""
    except OSError:
        return True


@pytest.mark.parametrize("network", [rpc.OPEN, TOKEN], ids=["open", "token"])
async def test_messages_of_any_size_arrive_whole_and_a_token_hides_them(network):
    async with echoing(network) as worker:
        with contextlib.closing(Meddler(worker.port)) as meddler:
            meddler.recording = []
            async with worker.dial(MEDDLER_HOST) as pipe:
                for value in b"", b"a secret prompt", bytes(range(256)) * 40_000:
                    await round_trip(pipe, value)
    assert (b"a secret prompt" in b"".join(meddler.recording)) == (network is rpc.OPEN)


async def test_pipe_keeps_no_buffer_of_its_largest_message():
    large = bytes(40 << 20)
    async with echoing(TOKEN) as worker, contextlib.AsyncExitStack() as stack:
        sizes = []
        for _ in range(4):
            pipe = await stack.enter_async_context(worker.dial())
            await round_trip(pipe, large)
            await round_trip(pipe)
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[0] < 2 * len(large)


async def test_messages_that_are_written_together_do_not_mix():
    values = [bytes([number]) * (8 << 20) for number in range(3)]
    async with echoing() as worker, worker.dial() as pipe:
        for value in values:
            pipe.write(BytesValue(value=value))
        assert [zlib.crc32(one) for one in await next_values(pipe, 3)] == [*map(zlib.crc32, values)]


async def test_error_in_taking_a_message_ends_the_pipe_and_is_raised():
    async with echoing() as worker, worker.dial() as pipe:
        pipe.write(BytesValue())
        with pytest.raises(ZeroDivisionError):
            await pipe.read(lambda _: 1 / 0)
        await until(lambda: worker.echo.num_open == 0)


def joined(parts):
    return BytesValue(value=b"".join(parts))


async def test_outbox_sends_a_turns_items_as_one_message_and_keeps_those_that_can_wait():
    outbox = Outbox()
    async with echoing() as worker, worker.dial() as pipe, asyncio.TaskGroup() as tasks:
        outbox.put(b"a")
        pouring = tasks.create_task(outbox.pour(pipe, joined))
        outbox.put(b"b")
        assert await next_values(pipe, 1) == [b"ab"]
        outbox.put(b"c", can_wait=True)
        await round_trip(pipe)
        outbox.hurry()
        assert await next_values(pipe, 1) == [b"c"]
        pouring.cancel()


@pytest.mark.parametrize("network", [rpc.OPEN, TOKEN], ids=["open", "token"])
async def test_outbox_makes_no_message_while_its_peer_is_behind(network):
    outbox, made, count = Outbox(lambda _: MAX_BATCH_BYTES), [], 64

    def large(batch):
        made.append(batch)
        return BytesValue(value=bytes(batch) * MAX_BATCH_BYTES)

    async with echoing(network) as worker, worker.dial() as pipe, asyncio.TaskGroup() as tasks:
        pouring = tasks.create_task(outbox.pour(pipe, large))
        for number in range(count):
            outbox.put(number)
        await let_it_leave()
        assert 0 < len(made) < count / 2
        assert [value[-1] for value in await next_values(pipe, count)] == [*range(count)]
        pouring.cancel()


async def test_error_in_making_a_message_ends_the_pipe_and_is_raised():
    outbox = Outbox()
    async with echoing() as worker, worker.dial() as pipe:
        outbox.put("no bytes")
        with pytest.raises(TypeError):
            await until_first(outbox.pour(pipe, joined), pipe.read(print))


async def test_ticket_is_needed_and_is_good_once():
    empty_message = bytes(4)
    async with echoing(Network(peer_timeout_s=0.5)) as worker:
        call = worker.call()
        ticket = (await call.read()).offer.ticket
        assert await is_hung_up_on(worker.port, b"")
        assert await is_hung_up_on(worker.port, bytes(len(ticket)) + empty_message)
        assert not await is_hung_up_on(worker.port, ticket + empty_message)
        assert await is_hung_up_on(worker.port, ticket + empty_message)


async def test_ticket_does_not_stand_in_for_the_token():
    stranger = replace(cluster_network("another-fleet's-secret").tls, ca=TOKEN.tls.ca)
    async with echoing(TOKEN) as worker:
        call = worker.call()
        sent = (await call.read()).offer.ticket + bytes(4)
        for tls, is_refused in (stranger, True), (TOKEN.tls, False):
            context = ssl_context(tls, is_server=False)
            options = {"ssl": context, "server_hostname": tls.server_name}
            assert await is_hung_up_on(worker.port, sent, **options) == is_refused


async def test_message_over_the_limit_ends_the_pipe_before_it_is_read():
    async with echoing() as worker:
        call = worker.call()
        sent = (await call.read()).offer.ticket + struct.pack("!I", MAX_MESSAGE_BYTES + 1)
        assert await is_hung_up_on(worker.port, sent)
        assert await call.code() is grpc.StatusCode.OK


async def test_end_of_the_call_ends_a_pipe_that_has_gone_silent():
    async with echoing() as worker, worker.dial() as pipe:
        await round_trip(pipe)
        drop_packets_to(pipe)
        await worker.server.stop()
        assert await next_values(pipe, 1) == []
        pipe.write(BytesValue())


async def test_peer_that_hangs_up_without_reading_ends_the_pipe():
    async with echoing() as worker:
        call = worker.call()
        ticket = (await call.read()).offer.ticket
        _, writer = await asyncio.open_connection(LOOPBACK, worker.port)
        with contextlib.closing(writer):
            unread = BytesValue(value=bytes(32 << 20)).SerializeToString()
            writer.write(ticket + struct.pack("!I", len(unread)) + unread)
            writer.write_eof()
            async with asyncio.timeout(3):  # Before the kernel would give up on the echo.
                assert await call.code() is grpc.StatusCode.OK


async def test_caller_that_leaves_frees_its_place():
    async with echoing() as worker:
        async with worker.dial() as pipe:
            await round_trip(pipe)
            assert worker.echo.num_open == 1
        await until(lambda: worker.echo.num_open == 0)
        call = worker.call()
        ticket = (await call.read()).offer.ticket
        call.cancel()
        await until(lambda: ticket not in worker.echo.pipes._offered)


async def test_pipe_whose_packets_are_lost_ends_though_its_call_lives():
    async with echoing(Network(peer_timeout_s=2)) as worker, worker.dial() as pipe:
        await round_trip(pipe)
        drop_packets_to(pipe)
        assert await next_values(pipe, 1) == []


async def test_closed_request_port_is_named():
    async with echoing() as worker:
        with pytest.raises(NoPipe, match=f"--request-port, {MEDDLER_HOST}:{worker.port}") as raised:
            async with worker.dial(MEDDLER_HOST):
                pass
    assert raised.value.refusal is None


async def test_doctors_trial_names_a_closed_request_port():
    echo = Echo(rpc.OPEN)
    async with echo.pipes.listening(Address(LOOPBACK, port := free_port())):
        pass
    server = rpc.Server(pb.DESCRIPTOR, stubs.add_WorkerServiceServicer_to_server, echo, rpc.OPEN)
    endpoint = str(await server.start(Address(LOOPBACK, 0)))
    try:
        with pytest.raises(SetupError, match=f"cannot use decode .*--request-port, .*:{port}"):
            await asyncio.to_thread(relay_once, endpoint, pb.Start(), rpc.OPEN)
    finally:
        await server.stop()
