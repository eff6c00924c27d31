"""Two engines' network threads and a real registry, with the test in the schedulers' place."""

import contextlib
import functools
import threading
import time

import pytest

from harness.processes import eventually, free_port
from kvrelay.cli.source import read_registry
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.v1.control_pb2 import PullRequest
from kvrelay.v1.fleet_pb2 import HANDOFF_STATE_CLAIMED, ROLE_BOTH, Layout, Worker, WorkerStatus
from kvrelay_worker.handoff import claimant, owner
from kvrelay_worker.handoff.configure import read_settings
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.network_thread import NetworkThread
from kvrelay_worker.handoff.standalone_mode import StandaloneMode
from kvrelay_worker.rank.orders import PullResult
from kvrelay_worker.transfer_params import new_handoff_id, pull_request

DIGEST = b"d" * 32
LAYOUT = Layout(group_block_sizes=[4], tensor_parallel_size=1)


class Engine:
    def __init__(self, name, port):
        extra = {"worker_id": name, "pin_lease_seconds": 1}
        settings, _ = read_settings("KVRelayConnector", ROLE_BOTH, port, extra, {})
        worker = Worker(
            id=name,
            incarnation="1",
            protocol_version=PROTOCOL_VERSION,
            layout=LAYOUT,
            transports=["tcp"],
        )
        mode = StandaloneMode(settings, ROLE_BOTH)
        self.woken = threading.Event()
        status = functools.partial(WorkerStatus, role=ROLE_BOTH, total_blocks=9)
        self.thread = NetworkThread(settings, mode, Mailbox(), worker, status, self.woken.set)
        self.owner, self.claimant = self.thread.publisher.owner, self.thread.lookup.claimant
        self._registry = Address.parse(settings.registry)

    def pin(self, **fields):
        self.owner.expect(owner.Pin("p", new_handoff_id(), DIGEST, 8, **fields))
        return self.owner.finish("p", ((1, 2),))

    def claim(self, asked, digest=DIGEST):
        self.claimant.expect("d", pull := claimant.Pull(asked, digest, 7))
        eventually(lambda: pull.state is not claimant.State.CLAIMING)
        return pull

    def finish_pull(self):
        self.claimant.load("d", ((3, 4),), 7)
        assert self.claimant.report(PullResult("d"))

    def fleet(self):
        members, listing = read_registry([self._registry], rpc.OPEN)
        return {m.worker.id: m.status for m in members}, listing.handoffs


@pytest.fixture
def engines():
    with contextlib.ExitStack() as stack:
        port, started = free_port(), []
        for name in "a", "b":
            started.append(Engine(name, port))
            stack.callback(started[-1].thread.stop)
        eventually(lambda: len(started[0].fleet()[0]) == 2)
        yield started


@pytest.mark.parametrize("by", ["id", "digest"])
def test_either_engine_claims_the_others_pin_and_releases_it_when_its_request_ends(engines, by):
    for first, second in engines, engines[::-1]:
        pin = first.pin()
        eventually(lambda first=first: first.fleet()[1])
        pull = second.claim(PullRequest(handoff_id=pin.handoff_id if by == "id" else ""))
        assert (pull.state, pull.handoff.secret) == (claimant.State.CLAIMED, pin.secret)
        assert [handoff.state for handoff in first.fleet()[1]] == [HANDOFF_STATE_CLAIMED]
        second.claimant.finish("d")
        eventually(lambda first=first: not first.fleet()[1])
        assert pin.state is owner.State.RELEASED


def test_claim_wakes_its_engine(engines):
    first, second = engines
    second.claim(PullRequest(handoff_id=first.pin().handoff_id))
    assert second.woken.wait(5)


def test_whole_pull_releases_its_pin_even_if_the_engine_stops_at_once(engines):
    first, second = engines
    pin = first.pin()
    second.claim(PullRequest(handoff_id=pin.handoff_id))
    second.finish_pull()
    second.thread.stop()
    assert pin.state is owner.State.PULLED


def test_held_pin_is_left_to_the_request_that_holds_it(engines):
    first, second = engines
    pin = first.pin(is_held=True)
    second.claim(pull_request(first.thread.publisher.record(pin)))
    second.finish_pull()
    second.thread.stop()
    assert pin.state is owner.State.PINNED


def test_claimant_renews_the_pin_and_without_it_the_pin_expires(engines):
    first, second = engines
    pin = first.pin()
    deadline = pin.deadline
    second.claim(PullRequest(handoff_id=pin.handoff_id))
    eventually(lambda: pin.deadline > deadline + 1)
    assert first.fleet()[0]["a"].pinned_blocks == 2
    second.thread.stop()
    eventually(lambda: not first.fleet()[1])
    assert (pin.state, list(first.fleet()[0])) == (owner.State.EXPIRED, ["a"])


def test_claimant_that_still_waits_for_blocks_learns_that_the_pin_has_ended(engines):
    first, second = engines
    pull = second.claim(PullRequest(handoff_id=first.pin().handoff_id))
    assert first.owner.cancel_newest()
    eventually(lambda: pull.failure is Fallback.PIN_EXPIRED)
    assert second.claimant.tokens_to_load("d", 0) == 0


def test_claim_of_another_prompts_handoff_fails_and_leaves_it_pinned(engines):
    first, second = engines
    pin = first.pin()
    pull = second.claim(PullRequest(handoff_id=pin.handoff_id), digest=b"e" * 32)
    assert (pull.failure, pin.state) == (Fallback.IDENTITY_MISMATCH, owner.State.PINNED)
    eventually(lambda: first.fleet()[0]["b"].fallbacks == {"identity_mismatch": 1})


def test_pull_with_a_record_starts_at_once_and_its_claim_shows_once_it_is_published(engines):
    first, second = engines
    first.owner.expect(pin := owner.Pin("p", new_handoff_id(), DIGEST, 8))
    asked = pull_request(first.thread.publisher.record(pin))
    second.claimant.expect("d", claimant.Pull(asked, DIGEST, 7))
    assert second.claimant.tokens_to_load("d", 0) == 7
    time.sleep(0.3)  # Longer than a claim that is waited for would be tried.
    first.owner.finish("p", ((1, 2),))
    eventually(lambda: [handoff.claimant_id for handoff in first.fleet()[1]] == ["b"])


def test_claim_uses_the_record_that_came_with_it_if_the_registry_has_none(engines):
    first, second = engines
    record = first.thread.publisher.record(owner.Pin("p", "never published", DIGEST, 8, lease_s=1))
    assert second.claim(pull_request(record)).handoff == record
    second.claimant.finish("d")
    assert second.claim(PullRequest(handoff_id=record.id)).failure is Fallback.CLAIM_FAILED
