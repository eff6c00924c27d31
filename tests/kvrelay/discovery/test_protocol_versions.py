"""A service of another release is named and never used, and its records in Redis do no harm."""

import asyncio
import contextlib

import grpc
import pytest

from kvrelay.discovery.membership import Membership, Unwelcome
from kvrelay.discovery.reader import RegistryReader
from kvrelay.discovery.replicas import open_replicas
from kvrelay.fleet.document import fleet_document
from kvrelay.fleet.health import model_health
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.registry_pb2_grpc import (
    RegistryServiceServicer,
    add_RegistryServiceServicer_to_server,
)
from kvrelay_registry.redis_store import RedisStore
from kvrelay_registry.store import Table
from tests.gateway.routing.test_routing import chosen, fleet_of, member
from tests.registry.test_registry import heartbeat, join, replica
from tests.support.front import until

# A decode worker "old" of the model "m", and its handoff "h", as the format's first release wrote.
STORED_WORKER = (
    "0a260a036f6c641201311802220b3132372e302e302e313a392a016d3a050810320172420374637012020801"
)
STORED_HANDOFF = "0a1a0a016812070a036f6c6418012201642a017332040a02010238141001"
FOREIGN = "speaks version 0 of kvrelay's protocol"


async def test_registry_starts_on_the_stored_records_and_names_their_worker(redis_server):
    redis_server.client.flushall()
    store = await RedisStore.connect(redis_server.url)
    await store.swap(Table.WORKERS, "old", None, bytes.fromhex(STORED_WORKER), 30)
    await store.swap(Table.HANDOFFS, "h", None, bytes.fromhex(STORED_HANDOFF), 30)
    await store.close()
    async with replica(redis_server.url) as registry:
        members = (await registry.ListWorkers(pb.ListWorkersRequest())).members
        fleet = fleet_document(members, await registry.ListHandoffs(pb.ListHandoffsRequest()))
        assert [(h["id"], h["owner"], h["blocks"]) for h in fleet["handoffs"]] == [("h", "old", 2)]
        assert f"old {FOREIGN}" in " ".join(model_health(fleet)[0]["problems"])
        with pytest.raises(grpc.aio.AioRpcError, match=f"old {FOREIGN}"):
            await heartbeat(registry, "old")
        await join(registry, "old", "restarted")


def test_gateway_sends_nothing_to_a_worker_of_another_version():
    idle, prefill = member("d-old"), member("p-old")
    idle.worker.protocol_version = prefill.worker.protocol_version = 0
    assert chosen(fleet_of(idle, prefill, member("d", running=9))) == ["d"]


async def test_registry_refuses_a_worker_and_a_gateway_of_another_version():
    async with replica(None) as registry:
        with pytest.raises(grpc.aio.AioRpcError, match=f"w {FOREIGN}"):
            await registry.Join(pb.JoinRequest(worker={"id": "w", "incarnation": "1"}))
        with pytest.raises(grpc.aio.AioRpcError, match=f"the gateway {FOREIGN}"):
            await registry.WatchWorkers(pb.WatchWorkersRequest()).read()


class Unversioned(RegistryServiceServicer):
    async def Join(self, request, context):
        return pb.JoinResponse(lease_ms=10_000)

    async def WatchWorkers(self, request, context):
        yield pb.WatchWorkersResponse(snapshot=True, members=[member("d")])


async def test_worker_and_gateway_refuse_a_registry_of_another_version(caplog):
    server = rpc.Server(pb.DESCRIPTOR, add_RegistryServiceServicer_to_server, Unversioned())
    address, changes = await server.start(Address(LOOPBACK, 0)), []
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.stop)
        replicas = await stack.enter_async_context(open_replicas([address], rpc.OPEN))
        with pytest.raises(Unwelcome, match=FOREIGN):
            await asyncio.wait_for(Membership(replicas).keep(lambda: member("d")), 10)
        stack.callback(asyncio.create_task(RegistryReader(replicas).watch(changes.append)).cancel)
        await until(lambda: FOREIGN in caplog.text)
    assert changes == []
