"""A worker's membership of the fleet, against real registries."""

import asyncio
import contextlib

import pytest

from harness.processes import free_port
from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.tasks import Tasks
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, WORKER_STATE_DRAINING, Member, Worker
from kvrelay.v1.registry_pb2 import HeartbeatRequest, JoinRequest, LeaveRequest, ListWorkersRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_registry.server import open_registry
from tests.support.front import until


class Scene:
    """A worker that knows of two replicas, each with a store of its own."""

    def __init__(self, stack):
        self._stack, self.tasks = stack, Tasks()
        self.addresses = [Address(LOOPBACK, free_port()) for _ in range(2)]
        self.member = Member(
            worker=Worker(id="w", incarnation="1", protocol_version=PROTOCOL_VERSION),
            status={"role": ROLE_DECODE},
        )

    async def start_registry(self, index, **settings):
        """Returns what stops it."""
        own = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        await own.enter_async_context(open_registry(self.addresses[index], **settings))
        channel = await own.enter_async_context(rpc.channel(str(self.addresses[index])))
        self.registry = RegistryServiceStub(channel)
        return own.aclose

    async def join(self):
        replicas = await self._stack.enter_async_context(open_replicas(self.addresses, rpc.OPEN))
        self.membership = Membership(replicas)
        self._stack.push_async_callback(self.tasks.cancel)
        self.tasks.spawn(self.membership.keep(lambda: Member(**self._fields())))

    async def listed(self):
        return list((await self.registry.ListWorkers(ListWorkersRequest())).members)

    async def until_listed(self):
        async with asyncio.timeout(10):
            while await self.listed() != [Member(**self._fields())]:
                await asyncio.sleep(0.02)

    def _fields(self):
        return {"worker": self.member.worker, "status": self.member.status}


@pytest.fixture
async def scene():
    async with contextlib.AsyncExitStack() as stack:
        yield Scene(stack)


async def test_worker_joins_reports_each_change_and_leaves_when_stopped(scene):
    await scene.start_registry(0)
    await scene.join()
    await scene.until_listed()
    scene.member.status.role = ROLE_PREFILL
    await scene.until_listed()
    await scene.tasks.cancel()
    assert await scene.listed() == []


async def test_worker_whose_record_was_lost_joins_again(scene):
    await scene.start_registry(0)
    await scene.join()
    await scene.until_listed()
    await scene.registry.Leave(LeaveRequest(worker_id="w", incarnation="1"))
    assert await scene.listed() == []
    await scene.until_listed()


async def test_worker_knows_when_no_replica_answers_and_finds_the_one_that_does(scene):
    stop = await scene.start_registry(0)
    await scene.join()
    await scene.until_listed()
    await stop()
    await until(lambda: not scene.membership.reachable)
    await scene.start_registry(1)
    await scene.until_listed()
    await until(lambda: scene.membership.reachable)


@pytest.mark.parametrize(
    ("field", "value"), [("state", WORKER_STATE_DRAINING), ("role", ROLE_PREFILL)]
)
async def test_in_a_large_fleet_only_urgent_news_is_sent_at_once(scene, monkeypatch, field, value):
    monkeypatch.setattr("kvrelay_registry.watch.WorkerWatch.num_stored", lambda self: 10**6)
    await scene.start_registry(0, lease_s=600)
    await scene.join()
    for pulls in 0, 1:  # A join, and the heartbeat whose answer sets the pause.
        scene.member.status.pulls = pulls
        await scene.until_listed()
    scene.member.status.pulls = 2
    await asyncio.sleep(1)
    assert (await scene.listed())[0].status.pulls == 1
    setattr(scene.member.status, field, value)
    await scene.until_listed()


async def test_pause_never_lets_a_lease_lapse(scene, monkeypatch):
    monkeypatch.setattr("kvrelay_registry.watch.WorkerWatch.num_stored", lambda self: 10**6)
    await scene.start_registry(0, lease_s=3)
    await scene.registry.Join(JoinRequest(worker=scene.member.worker, status=scene.member.status))
    answer = await scene.registry.Heartbeat(HeartbeatRequest(worker_id="w", incarnation="1"))
    assert answer.pause_ms == 1000
