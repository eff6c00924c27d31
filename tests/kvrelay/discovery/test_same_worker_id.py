"""Of two workers with one id, the earlier is told to stop, and never the later."""

import asyncio
import contextlib
import time

import grpc
import pytest

from kvrelay.discovery import membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.errors import SetupError
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, Member, Worker
from tests.registry.test_registry import replica, workers
from tests.support.grpc_checks import refused


class Twin:
    def __init__(self, incarnation):
        self.incarnation, self.is_paused = incarnation, False

    def describe(self):
        worker = Worker(
            id="w",
            incarnation=self.incarnation,
            protocol_version=PROTOCOL_VERSION,
            hostname="there",
            pid=42,
        )
        # A status that always changes is sent at every check.
        status = {"role": ROLE_DECODE, "pulls": time.monotonic_ns()}
        return None if self.is_paused else Member(worker=worker, status=status)

    async def assert_replaced(self):
        with pytest.raises(SetupError, match=r"newer worker \(pid 42 on there\).* w\b") as raised:
            await asyncio.wait_for(self.keeping, 3)
        assert raised.type is membership.Unwelcome


class Scene:
    def __init__(self, stack, registry):
        self._stack, self.registry = stack, registry

    async def start(self, incarnation):
        twin, addresses = Twin(incarnation), [Address.parse(self.registry.address)]
        replicas = await self._stack.enter_async_context(open_replicas(addresses, rpc.OPEN))
        twin.keeping = asyncio.create_task(membership.Membership(replicas).keep(twin.describe))
        self._stack.push_async_callback(asyncio.wait, [twin.keeping])
        self._stack.callback(twin.keeping.cancel)
        await self.until_held_by(incarnation)
        await asyncio.sleep(0.2)
        return twin

    async def until_held_by(self, incarnation):
        async with asyncio.timeout(3):
            while await workers(self.registry) != [("w", incarnation)]:
                await asyncio.sleep(0.02)


@pytest.fixture
async def scene(redis_server):
    redis_server.client.flushall()
    async with contextlib.AsyncExitStack() as stack:
        yield Scene(stack, await stack.enter_async_context(replica(redis_server.url)))


async def test_earlier_worker_is_told_who_replaced_it(scene):
    earlier, later = await scene.start("b"), await scene.start("a")
    await earlier.assert_replaced()
    assert await workers(scene.registry) == [("w", "a")]
    assert not later.keeping.done()


@pytest.mark.parametrize("first_back", ["earlier", "later"])
async def test_later_worker_wins_whichever_is_first_back_after_a_wipe(
    scene, redis_server, first_back
):
    earlier = await scene.start("earlier")
    earlier.is_paused = True
    later = await scene.start("later")
    later.is_paused = True
    await asyncio.sleep(0.1)
    redis_server.client.flushall()
    (earlier if first_back == "earlier" else later).is_paused = False
    await scene.until_held_by(first_back)
    earlier.is_paused = later.is_paused = False
    await earlier.assert_replaced()
    assert await workers(scene.registry) == [("w", "later")]
    assert not later.keeping.done()


async def test_joining_again_does_not_evict_a_later_worker(scene):
    await scene.start("later")
    worker = Worker(id="w", incarnation="earlier", protocol_version=PROTOCOL_VERSION)
    again = scene.registry.Join(
        pb.JoinRequest(worker=worker, status={"role": ROLE_DECODE}, age_ms=60_000)
    )
    await refused(again, grpc.StatusCode.ALREADY_EXISTS)
    assert await workers(scene.registry) == [("w", "later")]
