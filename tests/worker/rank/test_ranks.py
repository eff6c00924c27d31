"""A prefill rank, its owner and a decode rank, over real sockets and with no engine."""

import asyncio
import contextlib
import copy
import errno
import gc
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from harness.processes import eventually
from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1 import owner_pb2
from kvrelay.v1.fleet_pb2 import DataEndpoint, Handoff, Worker
from kvrelay.v1.owner_pb2_grpc import add_OwnerServiceServicer_to_server
from kvrelay_worker.handoff.owner import Owner, Pin
from kvrelay_worker.handoff.publisher import OwnerService
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.rank.orders import PullOrder
from kvrelay_worker.rank.peers import Peer, Peers
from kvrelay_worker.rank.rank import Rank
from kvrelay_worker.transports import local
from kvrelay_worker.transports.base import (
    PullError,
    RankSettings,
    StillWriting,
    TransportFailed,
    TransportSilent,
)
from tests.support.caches import ArrayCache
from tests.support.grpc_checks import assert_healthy_and_reflective

ORDER = ["fast", "tcp"]


@pytest.fixture
async def sides(request):
    """A handoff of blocks 1 and 2 that is pinned, and granted on the prefill rank."""
    source, destination = ArrayCache(4, seed=1), ArrayCache(4, seed=2)
    pins = Owner(30, lambda: 0, Mock(), 4)
    owner = rpc.Server(
        owner_pb2.DESCRIPTOR, add_OwnerServiceServicer_to_server, OwnerService(pins, "1")
    )
    address = await owner.start(Address(LOOPBACK, 0))
    settings = RankSettings(verify=getattr(request, "param", "auto"))
    prefill = Rank(["local", "tcp"], settings, source.cache)
    decode = Rank(["local", "tcp"], settings, destination.cache)
    pins.expect(Pin("p", "h", b"digest", 8))
    pins.grant("p", ((1, 2),))
    prefill.start_step(pins.take_orders())
    prefill.end_step()
    pin = pins.finish("p", ((1, 2),))
    worker = Worker(
        id="p",
        incarnation="1",
        data_endpoints=[r.endpoint for r in prefill.transports.registrations.values()],
    )
    handoff = Handoff(
        id=pin.handoff_id, secret=pin.secret, owner=worker, owner_endpoint=str(address)
    )
    with contextlib.closing(prefill), contextlib.closing(decode):
        yield SimpleNamespace(**locals())
        await owner.stop()


async def pull(sides):
    order = PullOrder("d", sides.handoff, [[Plan(((1, 2),), ((3, 0),))]], ["local", "tcp"])
    sides.decode.start_step([order])
    (result,) = await asyncio.to_thread(eventually, sides.decode.take_results)
    assert sides.decode.take_results() == []
    return result


def end_pin(sides):
    """Returns the requests whose blocks vLLM may then free."""
    sides.pins.cancel(sides.pin.handoff_id)
    sides.prefill.start_step(sides.pins.take_orders())
    sides.prefill.end_step()
    return eventually(sides.prefill.take_unpinned)


async def test_rank_pulls_a_handoff_until_its_blocks_are_freed(sides):
    result = await pull(sides)
    assert result.failure is None
    np.testing.assert_array_equal(sides.destination.kv[:, [3, 0]], sides.source.kv[:, [1, 2]])
    assert result.size_bytes == sides.source.kv[:, [1, 2]].nbytes
    assert end_pin(sides) == {"p"}
    assert (await pull(sides)).failure is Fallback.PULL_FAILED


@pytest.mark.parametrize("sides", ["auto", "off"], indirect=True)
@pytest.mark.parametrize("fault", ["blocks freed", "owner died"])
async def test_bytes_that_the_owner_does_not_vouch_for_are_a_failure(sides, monkeypatch, fault):
    def one_sided_read(handoff_id, secret, plan):
        sides.destination.kv[:, [3, 0]] = sides.source.kv[:, [1, 2]]
        end_pin(sides) if fault == "blocks freed" else sides.prefill.transports.close()

    monkeypatch.setattr(local._Link, "pull_blocks", staticmethod(one_sided_read))
    assert (await pull(sides)).failure is Fallback.NOT_CONFIRMED
    np.testing.assert_array_equal(sides.destination.kv[:, 3], sides.source.kv[:, 1])


async def test_closed_owner_port_fails_the_pull_and_is_named(sides, caplog):
    await sides.owner.stop()
    assert (await pull(sides)).failure is Fallback.PULL_FAILED
    assert "--owner-port" in caplog.text


async def test_only_the_first_pull_calls_the_owner(sides):
    assert (await pull(sides)).failure is None
    await sides.owner.stop()
    assert (await pull(sides)).failure is None


@pytest.mark.parametrize("obstacle", [None, "another machine", "ptrace_scope"])
async def test_pair_uses_local_where_it_can_and_else_tcp_and_says_why(
    sides, monkeypatch, caplog, obstacle
):
    if obstacle == "another machine":
        sides.handoff.owner.data_endpoints[0].pid_space = "elsewhere"
    elif obstacle:
        monkeypatch.setattr(local, "read_process", Mock(side_effect=OSError(errno.EPERM, "")))
    result = await pull(sides)
    assert (result.failure, result.transport) == (None, "tcp" if obstacle else "local")
    assert (obstacle or "") in caplog.text
    np.testing.assert_array_equal(sides.destination.kv[:, [3, 0]], sides.source.kv[:, [1, 2]])


async def test_read_that_cannot_be_stopped_is_reported_at_once_and_settled_when_it_ends(
    sides, monkeypatch
):
    ended = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(local, "read_process", Mock(side_effect=StillWriting("", ended.is_set)))
        result = await pull(sides)
    assert (result.failure, result.quarantined_blocks) == (Fallback.PULL_FAILED, 2)
    assert sides.decode.take_settled() == []
    ended.set()
    assert (sides.decode.take_settled(), sides.decode.take_settled()) == ([result], [])
    assert [await pull(sides)] == sides.decode.take_settled()


@pytest.mark.parametrize("error", [PullError(), StillWriting("")], ids=["ended", "stalled"])
async def test_closed_ranks_cache_is_freed_unless_a_read_may_still_write(sides, monkeypatch, error):
    arrays = ArrayCache(4, seed=2)
    memory = weakref.ref(arrays)
    monkeypatch.setattr(Peer, "pull_blocks", Mock(side_effect=error))
    with contextlib.closing(Rank(["tcp"], RankSettings(), arrays.cache, memory=arrays)) as rank:
        await pull(SimpleNamespace(decode=rank, handoff=sides.handoff))

    del rank, arrays
    error.__traceback__ = None
    gc.collect()
    assert (memory() is not None) == isinstance(error, StillWriting)


async def test_record_that_makes_no_sense_still_gets_its_report(sides):
    sides.handoff.owner.ClearField("data_endpoints")
    assert (await pull(sides)).failure is Fallback.PULL_FAILED


async def test_link_to_a_peer_that_has_left_or_restarted_is_closed_without_traffic(sides):
    earlier = copy.deepcopy(sides.handoff)
    earlier.owner.incarnation = "0"
    live, restarted = Mock(), Mock()
    transport = Mock(**{"connect.side_effect": [live, restarted]})
    with contextlib.closing(
        Peers(Mock(by_name={"tcp": transport}), rpc.OPEN, ping_interval_s=0.02)
    ) as links:
        with links.use(sides.handoff), links.use(earlier):
            pass
        await asyncio.to_thread(eventually, lambda: restarted.close.called)
        assert (len(links), live.close.called) == (1, False)
        await sides.owner.stop()
        await asyncio.to_thread(eventually, lambda: live.close.called)


async def test_owner_has_health_checking_and_reflection(sides):
    await asyncio.to_thread(assert_healthy_and_reflective, str(sides.address), "OwnerService")


async def test_pull_whose_transport_fails_goes_on_over_the_next(sides, monkeypatch):
    monkeypatch.setattr(local, "read_process", Mock(side_effect=TransportFailed("no route")))
    result = await pull(sides)
    assert (result.failure, result.transport) == (None, "tcp")
    np.testing.assert_array_equal(sides.destination.kv[:, [3, 0]], sides.source.kv[:, [1, 2]])


@pytest.fixture
def peer():
    """A peer with the links `fast` and `tcp`, and a clock that the test sets."""
    it = SimpleNamespace(fast=Mock(), tcp=Mock(), now_s=0)
    by_name = {name: Mock(**{"connect.return_value": getattr(it, name)}) for name in ORDER}
    owner = Worker(data_endpoints=[DataEndpoint(transport=name) for name in ORDER])
    handoff = Handoff(owner=owner, owner_endpoint=f"{LOOPBACK}:1")
    it.transports = Mock(by_name=by_name, size_bytes=lambda plan: 1e9, are_automatic=False)
    with contextlib.closing(Peer(handoff, it.transports, rpc.OPEN, lambda: it.now_s)) as p:
        it.pull = lambda: p.pull_blocks(handoff, Plan((), ()), ORDER)
        yield it


def test_failing_transport_is_tried_less_and_less_often_until_it_works(peer):
    peer.fast.pull_blocks.side_effect, tried_at = TransportFailed(), []
    for peer.now_s in range(120):
        assert peer.pull() == "tcp"
        tried_at += [peer.now_s] * (peer.fast.pull_blocks.call_count - len(tried_at))
    assert tried_at == [0, 15, 45, 105]
    peer.fast.pull_blocks.side_effect, peer.now_s = None, 225
    assert [peer.pull(), peer.pull()] == ["fast", "fast"]


@pytest.mark.parametrize(
    ("error", "then"),
    [(StillWriting(""), "tcp"), (TransportSilent(), "tcp"), (PullError("refused"), "fast")],
)
def test_pull_that_must_not_go_on_fails_and_only_the_transports_fault_moves_the_next(
    peer, error, then
):
    peer.fast.pull_blocks.side_effect = [error, None]
    with pytest.raises(type(error)):
        peer.pull()
    assert not peer.tcp.pull_blocks.called
    assert peer.pull() == then


@pytest.mark.parametrize(
    ("fast_s", "is_automatic", "expected"),
    [(2, True, "fffttttt"), (0.5, True, "ffftttff"), (0.1, True, "f" * 8), (2, False, "f" * 8)],
)
def test_auto_settles_on_the_transport_that_is_really_faster(peer, fast_s, is_automatic, expected):
    def taking(seconds):
        return lambda *_: setattr(peer, "now_s", peer.now_s + seconds)

    peer.transports.are_automatic = is_automatic
    peer.fast.pull_blocks.side_effect = taking(fast_s)
    peer.tcp.pull_blocks.side_effect = taking(1)
    assert "".join(peer.pull()[0] for _ in expected) == expected
