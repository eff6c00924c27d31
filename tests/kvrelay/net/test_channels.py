"""gRPC channels, when a name moves or a server is not one of kvrelay's."""

import asyncio
import contextlib
import socket
import struct
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.processes import free_port
from kvrelay import Client
from kvrelay.discovery import reader
from kvrelay.discovery.replicas import open_replicas
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.tasks import until_first
from kvrelay.v1 import gateway_pb2, gateway_pb2_grpc, registry_pb2, registry_pb2_grpc
from kvrelay_registry.server import open_registry
from tests.support.front import ANY_PORT, until


class NameServer(asyncio.DatagramProtocol):
    """Gives `host` for every name, or no address if it is None."""

    host = "127.0.0.1"

    def connection_made(self, transport):
        self._transport = transport
        self.port = transport.get_extra_info("sockname")[1]

    def datagram_received(self, query, sender):
        question = query[12 : query.index(0, 12) + 5]
        answer = b""
        if self.host and question[-4:-2] == b"\0\1":
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(self.host)
        header = query[:2] + struct.pack("!5H", 0x8180, 1, bool(answer), 0, 0)
        self._transport.sendto(header + question + answer, sender)


@pytest.fixture
async def dns():
    loop = asyncio.get_running_loop()
    transport, server = await loop.create_datagram_endpoint(NameServer, tuple(ANY_PORT))
    server.service_port = free_port()
    server.target = f"dns://127.0.0.1:{server.port}/registry.test:{server.service_port}"
    with contextlib.closing(transport):
        yield server


async def test_channel_follows_a_name_that_moves(dns):
    async with rpc.channel(dns.target) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for dns.host in "127.0.0.1", "127.0.0.2":
            async with open_registry(Address(dns.host, dns.service_port)):
                await check(health_pb2.HealthCheckRequest(), timeout=3, wait_for_ready=True)
            await asyncio.sleep(0.1)


@pytest.mark.slow
async def test_registry_is_found_soon_after_its_name_has_long_had_no_address(dns):
    dns.host, changes = None, []

    async def appear():
        # By now, gRPC's own wait between lookups has grown to several seconds.
        await asyncio.sleep(19)
        async with open_registry(Address("127.0.0.2", dns.service_port)):
            dns.host, started = "127.0.0.2", time.monotonic()
            await until(lambda: changes)
            assert time.monotonic() - started < 2.5

    async with open_replicas([dns.target], rpc.OPEN) as replicas:
        await until_first(reader.RegistryReader(replicas).watch(changes.append), appear())


class Stuck(registry_pb2_grpc.RegistryServiceServicer):
    """A registry that answers pings, but serves nothing."""

    async def WatchWorkers(self, request, context):
        await asyncio.Event().wait()
        yield

    async def ListWorkers(self, request, context):
        await asyncio.sleep(1.5)
        return registry_pb2.ListWorkersResponse()

    async def Leave(self, request, context):
        await context.abort(grpc.StatusCode.UNAVAILABLE, "stuck")


@contextlib.asynccontextmanager
async def stuck_registry(address):
    add = registry_pb2_grpc.add_RegistryServiceServicer_to_server
    server = rpc.Server(registry_pb2.DESCRIPTOR, add, Stuck())
    try:
        yield await server.start(address)
    finally:
        await server.stop()


async def test_name_is_followed_off_a_replica_that_stays_up_and_calls_in_flight_finish(dns):
    async with (
        stuck_registry(Address("127.0.0.1", dns.service_port)),
        open_registry(Address("127.0.0.2", dns.service_port)),
        open_replicas([dns.target], rpc.OPEN) as replicas,
    ):
        stub = replicas.stub
        in_flight = stub.ListWorkers(registry_pb2.ListWorkersRequest())
        await in_flight.wait_for_connection()
        in_flight = stub.ListWorkers(registry_pb2.ListWorkersRequest())
        dns.host = "127.0.0.2"
        replicas.try_next()
        await stub.Leave(registry_pb2.LeaveRequest(worker_id="w", incarnation="1"))
        await in_flight


async def test_watch_leaves_a_replica_that_has_fallen_silent(monkeypatch, caplog):
    monkeypatch.setattr(reader, "_MAX_SILENCE_S", 0.5, raising=False)
    changes = []
    async with (
        stuck_registry(ANY_PORT) as stuck,
        open_registry(ANY_PORT) as healthy,
        open_replicas([stuck, healthy.address], rpc.OPEN) as replicas,
    ):
        watching = reader.RegistryReader(replicas).watch(changes.append)
        await until_first(watching, until(lambda: changes))
    assert "silent" in caplog.text


@pytest.mark.slow
async def test_client_waits_through_a_server_with_the_default_ping_policy():
    class Slow(gateway_pb2_grpc.GatewayServiceServicer):
        async def ListModels(self, request, context):
            await asyncio.sleep(14)
            return gateway_pb2.ListModelsResponse(models=[{"id": "m"}])

    server = grpc.aio.server()
    gateway_pb2_grpc.add_GatewayServiceServicer_to_server(Slow(), server)
    port = server.add_insecure_port(str(ANY_PORT))
    await server.start()
    try:
        with Client(f"127.0.0.1:{port}") as client:
            assert await asyncio.to_thread(client.models) == ["m"]
    finally:
        await server.stop(0)


async def test_server_finds_another_port_if_its_free_one_is_taken_before_it_binds(monkeypatch):
    with socket.create_server(ANY_PORT) as other:
        taken, free = other.getsockname()[1], free_port()
        ports = iter([[taken], [free]])
        monkeypatch.setattr(rpc, "reserve_ports", lambda *_: next(ports))
        async with open_registry(ANY_PORT) as registry:
            assert registry.address.port == free
