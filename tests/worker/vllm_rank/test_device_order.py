"""Who waits for an accelerator, and for which of its work, on a stand-in that is asynchronous."""

import contextlib
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from harness.processes import eventually
from kvrelay.v1.fleet_pb2 import Handoff, Worker
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.rank.orders import PullOrder, ReceiptOrder, Settlement
from kvrelay_worker.rank.peers import Peer
from kvrelay_worker.rank.rank import Rank
from kvrelay_worker.transports.base import RankSettings
from kvrelay_worker.transports.grants import Grant
from tests.doubles.async_device import AsyncDevice
from tests.worker.vllm_rank.test_staging import make_cache


@pytest.fixture
def start(monkeypatch):
    """Starts a rank. All share one device."""
    monkeypatch.setattr(Peer, "greet", Mock())
    device = AsyncDevice(monkeypatch)
    with contextlib.ExitStack() as stack:

        def start(**options):
            kv, cache = make_cache("LBHNC", 4, "cpu", torch.half, staged=True)
            rank = Rank(["tcp"], RankSettings(), cache, **options)
            stack.callback(rank.close)
            return SimpleNamespace(kv=kv, rank=rank, device=device)

        yield start
        device.finish_steps()
    assert device.misuses == []


def step(side, *orders, writes=()):
    def write():
        with torch.inference_mode():
            side.kv[:, list(writes)] = 7

    side.rank.start_step(orders)
    side.device.queue(write)
    side.rank.end_step()


def pull_of(block, source):
    endpoints = [source.rank.transports.registrations["tcp"].endpoint]
    owner = Worker(incarnation="1", data_endpoints=endpoints)
    handoff = Handoff(id="h", secret=b"s", owner=owner, owner_endpoint="127.0.0.1:1")
    return PullOrder(f"r{block}", handoff, [[Plan(((block,),), ((block,),))]], ["tcp"])


def has_pulled(side):
    return [(result.request_id, result.failure) for result in side.rank.take_results()]


def test_read_waits_for_the_step_that_writes_its_blocks_and_the_model_for_nothing(start):
    prefill, decode = start(), start(gets_idle_blocks=True)
    step(prefill, Grant("h", b"s", ((1,),), is_being_written=True), ReceiptOrder(5), writes=[1])
    assert prefill.rank.take_receipts() == [5]
    step(decode, pull_of(1, prefill))
    time.sleep(0.3)
    assert not has_pulled(decode)
    prefill.device.finish_steps()
    assert eventually(lambda: has_pulled(decode)) == [("r1", None)]
    assert (decode.kv[:, 1] == 7).all()


def test_chunk_that_is_done_is_read_while_later_steps_run_on_both_sides(start):
    prefill, decode = start(), start(gets_idle_blocks=True)
    step(prefill, Grant("h", b"s", ((1,),), is_being_written=True), writes=[1])
    prefill.device.finish_steps()
    later = Grant("h", b"s", ((1, 2),), is_being_written=True)
    step(prefill, Settlement("h", ((1,),)), later, writes=[2])
    step(decode, writes=[3])
    step(decode, pull_of(1, prefill), pull_of(2, prefill))
    assert eventually(lambda: has_pulled(decode)) == [("r1", None)]
    assert (decode.kv[:, 1] == 7).all()


def test_pull_waits_for_earlier_steps_where_vllm_may_hand_out_a_block_in_use(start):
    prefill, decode = start(), start()
    step(prefill, Grant("h", b"s", ((1,),)))
    prefill.device.finish_steps()
    step(decode, writes=[1])
    step(decode, pull_of(1, prefill))
    time.sleep(0.3)
    assert not has_pulled(decode)
    decode.device.finish_steps()
    assert eventually(lambda: has_pulled(decode)) == [("r1", None)]
    assert torch.equal(decode.kv[:, 1], prefill.kv[:, 1])
