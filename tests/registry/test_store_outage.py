"""While Redis is down, gateways still learn what the registry hears from workers."""

import asyncio
import contextlib

import grpc
import pytest

from harness.redis_server import MovingName, RedisServer
from kvrelay.discovery.membership import Membership
from kvrelay.discovery.reader import RegistryReader
from kvrelay.discovery.replicas import open_replicas
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.tasks import Tasks
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import Member, Worker
from kvrelay_gateway.routing.fleet import Fleet
from tests.registry.test_registry import replica
from tests.support.front import until
from tests.support.grpc_checks import refused

LEASE_S = 2


class Scene:
    def __init__(self, stack, redis):
        self.stack, self.redis = stack, redis

    async def registry(self, url=None):
        return await self.stack.enter_async_context(replica(url or self.redis.url, LEASE_S))

    async def _run(self, registries, start):
        addresses = [Address.parse(registry.address) for registry in registries]
        replicas = await self.stack.enter_async_context(open_replicas(addresses, rpc.OPEN))
        tasks = Tasks()
        self.stack.push_async_callback(tasks.cancel)
        return tasks.spawn(start(replicas))

    async def worker(self, name, *registries):
        worker = Running(name)
        worker.task = await self._run(registries, lambda r: Membership(r).keep(worker.describe))
        return worker

    async def gateway(self, *registries):
        fleet = Fleet()
        await self._run(registries, lambda r: RegistryReader(r).watch(fleet.apply))
        return fleet


class Running:
    def __init__(self, name):
        self._worker = Worker(id=name, incarnation="1", protocol_version=PROTOCOL_VERSION)
        self.pulls, self.is_dead = 0, False

    def describe(self):
        status = {"role": "ROLE_DECODE", "pulls": self.pulls}
        return None if self.is_dead else Member(worker=self._worker, status=status)


def pulls(fleet):
    return {member.worker.id: member.status.pulls for member in fleet.members()}


@pytest.fixture
async def scene(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield Scene(stack, stack.enter_context(contextlib.closing(RedisServer(tmp_path))))


@pytest.mark.parametrize("fault", ["killed", pytest.param("frozen", marks=pytest.mark.slow)])
async def test_gateways_follow_the_fleet_through_an_outage(scene, fault):
    registry = await scene.registry()
    busy, dying, leaving = [await scene.worker(n, registry) for n in ("busy", "dying", "leaving")]
    running = await scene.gateway(registry)
    await until(lambda: len(pulls(running)) == 3)
    with contextlib.ExitStack() as outage:
        if fault == "frozen":
            outage.enter_context(scene.redis.process.frozen())
        else:
            scene.redis.process.kill()
            outage.callback(scene.redis.start)
        await refused(registry.ListHandoffs(pb.ListHandoffsRequest()), grpc.StatusCode.UNAVAILABLE)
        restarted = await scene.gateway(registry)
        await until(lambda: len(pulls(restarted)) == 3)
        busy.pulls, dying.is_dead = 7, True
        leaving.task.cancel()
        await scene.worker("new", registry)
        await until(lambda: pulls(running) == pulls(restarted) == {"busy": 7, "new": 0})
    busy.pulls = 8
    await until(lambda: scene.redis.client.hlen("kvrelay:v1:{workers}:values") == 2)
    await until(lambda: pulls(running) == pulls(restarted) == {"busy": 8, "new": 0})


@pytest.mark.slow
async def test_replica_does_not_drop_workers_that_report_only_to_another(scene):
    one, other = await scene.registry(), await scene.registry()
    await scene.worker("far", other)
    both = await scene.worker("both", other, one)
    running = await scene.gateway(one)
    await until(lambda: len(pulls(running)) == 2)
    scene.redis.process.kill()
    both.pulls = 1
    await asyncio.sleep(LEASE_S + 1)
    restarted = await scene.gateway(one)
    await until(lambda: pulls(running) == pulls(restarted) == {"far": 0, "both": 1})


@pytest.mark.slow
async def test_fleet_moves_off_the_one_replica_that_has_lost_redis(scene):
    name = await scene.stack.enter_async_context(MovingName(scene.redis))
    cut_off, healthy = await scene.registry(name.url), await scene.registry()
    worker = await scene.worker("w", cut_off, healthy)
    fleet = await scene.gateway(cut_off, healthy)
    await until(lambda: pulls(fleet))
    await name.aclose()
    await asyncio.sleep(LEASE_S + 1)
    worker.pulls = 1
    await until(lambda: pulls(fleet) == {"w": 1})
