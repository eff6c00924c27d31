"""A decode rank between a prefill rank that has gone silent and one that is healthy."""

import asyncio
import contextlib
import socket
import threading
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from harness.processes import eventually
from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.net.network import Network
from kvrelay.v1 import owner_pb2
from kvrelay.v1.fleet_pb2 import Handoff, Worker
from kvrelay.v1.owner_pb2_grpc import add_OwnerServiceServicer_to_server
from kvrelay_worker.handoff.publisher import OwnerService
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.rank.orders import PullOrder
from kvrelay_worker.rank.pull_threads import PullThreads
from kvrelay_worker.rank.rank import Rank
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.grants import Grant
from tests.support.caches import ArrayCache

TIMEOUT_S = 1.5


@pytest.fixture
async def sides():
    source, destination = ArrayCache(4, seed=1), ArrayCache(4, seed=2)
    service = OwnerService(Mock(), "healthy")
    service.Ping = AsyncMock(return_value=owner_pb2.PingResponse())  # For any incarnation.
    owner = rpc.Server(owner_pb2.DESCRIPTOR, add_OwnerServiceServicer_to_server, service)
    address = await owner.start(Address(LOOPBACK, 0))
    network = Network(peer_timeout_s=TIMEOUT_S)
    settings = RankSettings(pull_timeout_s=TIMEOUT_S, network=network, verify="full")
    with (
        # The kernel accepts its connections, and nobody answers them.
        socket.create_server((LOOPBACK, 0), backlog=64) as silent,
        contextlib.closing(Rank(["tcp"], RankSettings(), source.cache)) as prefill,
        contextlib.closing(Rank(["tcp"], settings, destination.cache)) as decode,
    ):
        prefill.start_step([Grant("h", b"secret", ((1,),))])
        prefill.end_step()
        endpoints = [prefill.transports.registrations["tcp"].endpoint]

        def handoff(name):
            worker = Worker(id=name, incarnation=name, data_endpoints=endpoints)
            return Handoff(id="h", secret=b"secret", owner=worker, owner_endpoint=str(address))

        yield SimpleNamespace(
            decode=decode, handoff=handoff, silent=f"{LOOPBACK}:{silent.getsockname()[1]}"
        )
        await owner.stop()


def order(request_id, handoff):
    return PullOrder(request_id, handoff, [[Plan(((1,),), ((2,),))]], ["tcp"])


async def results(rank, count):
    """Each request's failure, in the order of their ends."""
    failures = {}
    async with asyncio.timeout(20):
        while len(failures) < count:
            failures |= {result.request_id: result.failure for result in rank.take_results()}
            await asyncio.sleep(0.01)
    return failures


def silence(sides, step):
    handoff = sides.handoff("silent")
    if step == "read":
        handoff.owner.data_endpoints[0].address = sides.silent
    elif step == "check":
        handoff.owner.data_endpoints[0].check_address = sides.silent
    else:
        handoff.owner_endpoint = sides.silent
    return [order(str(number), handoff) for number in range(32)]


@pytest.mark.parametrize("step", ["read", "check", "greeting"])
async def test_silent_peer_delays_no_other_and_costs_its_own_pulls_one_timeout(sides, step):
    started_s = time.monotonic()
    sides.decode.start_step([*silence(sides, step), order("healthy", sides.handoff("healthy"))])
    failures = await results(sides.decode, 33)
    assert next(iter(failures.items())) == ("healthy", None)
    assert time.monotonic() - started_s < 2 * TIMEOUT_S
    del failures["healthy"]
    assert set(failures.values()) == {Fallback.PULL_FAILED}


async def test_peer_that_was_silent_is_asked_again_by_the_next_pull(sides):
    sides.decode.start_step(silence(sides, "read"))
    await results(sides.decode, 32)
    sides.decode._peers._drop("silent")  # So that its links are made anew, to a rank that answers.
    sides.decode.start_step([order("next", sides.handoff("silent"))])
    assert await results(sides.decode, 1) == {"next": None}


async def test_refusal_does_not_fail_the_pulls_behind_it(sides):
    refused, granted = sides.handoff("healthy"), sides.handoff("healthy")
    refused.secret = b"another"
    sides.decode.start_step([order(str(n), granted if n % 2 else refused) for n in range(32)])
    failures = await results(sides.decode, 32)
    assert {int(name) for name, failure in failures.items() if not failure} == set(range(1, 32, 2))


def test_threads_of_a_peer_that_has_gone_are_let_go():
    ran, busy = [], threading.Event()
    with contextlib.closing(PullThreads(idle_s=0)) as threads:
        threads.submit("busy", lambda queued: busy.wait(10))
        threads.submit("gone", lambda queued: ran.append(threading.current_thread())).result(10)
        eventually(lambda: threads.submit("new", Mock()) and not ran[0].is_alive())
        queued = threads.submit("busy", Mock())
        busy.set()
        queued.result(10)


def test_peer_over_the_limit_is_refused_until_another_is_idle():
    busy = threading.Event()
    with contextlib.closing(PullThreads(max_peers=2)) as threads:
        pulls = [threads.submit(peer, lambda queued: busy.wait(10)) for peer in "aba"]
        with pytest.raises(PullError, match="2 other workers"):
            threads.submit("c", Mock())
        busy.set()
        eventually(lambda: all(pull.done() for pull in pulls))
        time.sleep(0.05)  # A pull is done just before its pool hears of it.
        threads.submit("c", Mock()).result(10)
