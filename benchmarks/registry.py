"""The registry's CPU for one handoff, among simulated workers. As a program, an empty server."""

import asyncio
import contextlib
import secrets
import sys
from statistics import median

import grpc
import uvloop

from benchmarks.measure import Result, Row, cpu_seconds
from benchmarks.stand_in import member
from kvrelay import rpc
from kvrelay.tasks import Tasks
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import BlockTable, Handoff
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from tests.support.processes import KVRELAY, Process, free_port
from tests.support.redis_server import RedisServer

_ROUNDS, _CALLS, _CONCURRENCY, _HEARTBEATS = 5, 600, 16, 3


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


async def _live(registry, name, delay_s):
    own = member(name)
    await asyncio.sleep(delay_s)
    await registry.Join(pb.JoinRequest(worker=own.worker, status=own.status))
    for _ in range(_HEARTBEATS - 1):
        await asyncio.sleep(1)
        own.status.pulls += 1
        await registry.Heartbeat(
            pb.HeartbeatRequest(worker_id=name, incarnation="1", status=own.status)
        )


async def _watch(registry):
    async for _ in registry.WatchWorkers(pb.WatchWorkersRequest()):
        pass


async def _measure(folder, redis_url, num_workers):
    addresses, tasks = [f"127.0.0.1:{free_port()}" for _ in range(2)], Tasks()
    commands = [
        [sys.executable, "-m", "benchmarks.registry", addresses[0]],
        [
            *KVRELAY,
            "registry",
            "--lease-seconds",
            120,
            "--listen",
            addresses[1],
            *(["--redis-url", redis_url] if redis_url else []),
        ],
    ]
    async with contextlib.AsyncExitStack() as stack:
        empty, served = (
            stack.enter_context(contextlib.closing(Process(c, folder / "registry.log")))
            for c in commands
        )
        channels = [await stack.enter_async_context(rpc.channel(a)) for a in addresses]
        await asyncio.wait_for(asyncio.gather(*(c.channel_ready() for c in channels)), 60)
        nothing, registry = channels[0].unary_unary("/Empty/Call"), RegistryServiceStub(channels[1])
        stack.push_async_callback(tasks.cancel)
        tasks.spawn(_watch(registry))
        # Heartbeats are timed apart. They cost the same with any number of handoffs.
        before = cpu_seconds(served)
        await asyncio.gather(
            *(_live(registry, f"decode-{n}", n / num_workers) for n in range(num_workers))
        )
        background = (cpu_seconds(served) - before) / _HEARTBEATS
        samples = [
            (
                await _cost_s(empty, lambda: nothing(b"")),
                await _cost_s(served, lambda: _hand_off(registry)),
            )
            for _ in range(_ROUNDS)
        ]
        assert len((await registry.ListWorkers(pb.ListWorkersRequest())).members) == num_workers
    empty_s, handoff_s = map(median, zip(*samples, strict=True))
    return empty_s * 1e6, handoff_s * 1e6, background * 100


def run(folder):
    rows, table = (
        [],
        [["Store and workers", "An empty call, µs", "A handoff, µs", "Heartbeats, % of a core"]],
    )
    with contextlib.closing(RedisServer(folder)) as redis:
        for store, url in ("embedded", None), ("Redis", redis.url):
            few, many = (uvloop.run(_measure(folder, url, count)) for count in (10, 1000))
            what = f"Registry CPU for each handoff, {store}"
            rows.append(Row(what, few[1], "an empty `grpc.aio` call", few[0], "µs", at_most=5))
            rows.append(
                Row(f"{what}, 1,000 workers", many[1], "10 workers", few[1], "µs", at_most=1.5)
            )
            table += [[f"{store}, 10", *few], [f"{store}, 1,000", *many]]
    return Result(rows, {"registry": table})


if __name__ == "__main__":
    uvloop.run(_serve_nothing(sys.argv[1]))
