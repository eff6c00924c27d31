"""The registry's CPU for handoffs and heartbeats. As a program, an empty gRPC server."""

import asyncio
import contextlib
import itertools
import secrets
import sys
from statistics import median

import grpc
import uvloop

from benchmarks.measure import Result, Row, cpu_seconds
from benchmarks.stand_in import member, stay_busy
from harness.processes import KVRELAY, Process, free_port
from harness.redis_server import RedisServer
from kvrelay.discovery.replicas import open_replicas
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.tasks import Tasks
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import BlockTable, Handoff
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

_ROUNDS, _CALLS, _CONCURRENCY, _GATEWAYS, _WINDOW_S = 5, 600, 16, 2, 4


async def _serve_nothing(address):
    async def nothing(request, context):
        return b""

    server = grpc.aio.server()
    server.add_registered_method_handlers(
        "Empty", {"Call": grpc.unary_unary_rpc_method_handler(nothing)}
    )
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


async def _cost_s(process, call):
    turns = iter(range(_CALLS))

    async def client():
        for _ in turns:
            await call()

    before = cpu_seconds(process)
    await asyncio.gather(*(client() for _ in range(_CONCURRENCY)))
    return (cpu_seconds(process) - before) / _CALLS


async def _hand_off(registry):
    record = Handoff(
        id=secrets.token_hex(16),
        digest=bytes(32),
        secret=bytes(32),
        owner=member("prefill").worker,
        block_tables=[BlockTable(block_ids=range(1000, 1256))],
    )
    await registry.PublishHandoff(pb.PublishHandoffRequest(handoff=record))
    claimed = await registry.ClaimHandoff(
        pb.ClaimHandoffRequest(handoff_id=record.id, digest=record.digest, claimant_id="decode")
    )
    await registry.ReleaseHandoff(
        pb.ReleaseHandoffRequest(handoff_id=record.id, secret=record.secret)
    )
    assert claimed.handoff == record


async def _watch(registry):
    async for _ in registry.WatchWorkers(pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION)):
        pass


@contextlib.asynccontextmanager
async def _server(folder, command):
    """Takes a command that lacks only its address. Yields its process, address and a channel."""
    address = f"127.0.0.1:{free_port()}"
    with contextlib.closing(Process([*command, address], folder / "server.log")) as process:
        async with rpc.channel(address) as channel:
            await asyncio.wait_for(channel.channel_ready(), 60)
            yield process, address, channel


async def _handoff_us(folder, flags, num_workers):
    """For an empty call and for a handoff, with no heartbeats beside them."""
    command = [*KVRELAY, "registry", *flags, "--lease-seconds", 120, "--listen"]
    async with (
        _server(folder, [sys.executable, "-m", "benchmarks.registry"]) as (empty, _, to_empty),
        _server(folder, command) as (served, _, channel),
    ):
        nothing, registry = to_empty.unary_unary("/Empty/Call"), RegistryServiceStub(channel)
        for number in range(num_workers):
            one = member(f"decode-{number}")
            await registry.Join(pb.JoinRequest(worker=one.worker, status=one.status))
        samples = [
            (
                await _cost_s(empty, lambda: nothing(b"")),
                await _cost_s(served, lambda: _hand_off(registry)),
            )
            for _ in range(_ROUNDS)
        ]
    return [[cost * 1e6 for cost in costs] for costs in zip(*samples, strict=True)]


async def _heartbeats_percent(folder, flags, num_workers):
    async with (
        _server(folder, [*KVRELAY, "registry", *flags, "--listen"]) as (served, address, channel),
        open_replicas([Address.parse(address)], rpc.OPEN) as replicas,
        contextlib.AsyncExitStack() as stack,
    ):
        registry, tasks = RegistryServiceStub(channel), Tasks()
        stack.push_async_callback(tasks.cancel)
        for _ in range(_GATEWAYS):
            tasks.spawn(_watch(registry))
        for number in range(num_workers):
            tasks.spawn(stay_busy(replicas, member(f"decode-{number}")))
        await asyncio.sleep(2 * _WINDOW_S)
        readings = [cpu_seconds(served)]
        for _ in range(_ROUNDS):
            await asyncio.sleep(_WINDOW_S)
            readings.append(cpu_seconds(served))
        assert len((await registry.ListWorkers(pb.ListWorkersRequest())).members) == num_workers
    return [(after - before) / _WINDOW_S * 100 for before, after in itertools.pairwise(readings)]


def _measure(folder, store, num_workers):
    with contextlib.ExitStack() as stack:
        flags = []
        if store == "Redis":
            flags = [
                "--redis-url",
                stack.enter_context(contextlib.closing(RedisServer(folder))).url,
            ]
        percent = uvloop.run(_heartbeats_percent(folder, flags, num_workers))
        return *uvloop.run(_handoff_us(folder, flags, num_workers)), percent


def run(folder):
    heading = ["Store and workers", "An empty call, µs", "A handoff, µs", "Heartbeats, % of a core"]
    rows, table = [], [heading]
    for store in "embedded", "Redis":
        few, many = (_measure(folder, store, count) for count in (10, 1000))
        what, busy = f"Registry CPU for each handoff, {store}", f"1,000 busy workers, {store}"
        rows += [
            Row(what, few[1], "an empty `grpc.aio` call", few[0], "µs", at_most=5),
            Row(f"{what}, 1,000 workers", many[1], "10 workers", few[1], "µs", at_most=1.5),
            Row(f"Registry CPU for {busy}", many[2], "one core", 100, "%", at_most=0.3),
        ]
        table += [[f"{store}, 10", *map(median, few)], [f"{store}, 1,000", *map(median, many)]]
    return Result(rows, {"registry": table})


if __name__ == "__main__":
    uvloop.run(_serve_nothing(sys.argv[1]))
