"""When a worker borrows, from whom, and which copy of a prompt is kept. No engine is involved."""

import asyncio
import contextlib
import math
from contextlib import ExitStack

import pytest

from harness.app_backend import serving
from kvrelay.net import rpc
from kvrelay.scheduling.order import QueuedPrompt
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import (
    ROLE_DECODE,
    ROLE_PREFILL,
    ROLE_UNSPECIFIED,
    Handoff,
    Member,
    Origin,
    Worker,
)
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.frontend.loans.spare_copies import spare_copy
from kvrelay_worker.frontend.peers.pin_budget import PinBudget
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient, PullFailed
from kvrelay_worker.frontend.worker_status import FrontEndStatus
from tests.gateway.routing.test_routing import fleet_of, member
from tests.support.front import until
from tests.worker.frontend.test_dispatcher import Peer

FIELDS = {"token_ids": range(100), "cache_salt": "salt", "adapter": "adapter", "media": None}


class Clock:
    now_s = 0

    def __call__(self):
        return self.now_s


def measure(timer, pull_s, wait_s=0.1, samples=3):
    """`pull_s` is for 1,000 tokens, which take a second to compute."""
    for _ in range(samples):
        timer.pulled(1000, pull_s)
        timer.waited(wait_s)
    return timer


@pytest.mark.parametrize(
    ("pull_s", "samples", "min_tokens"),
    [(0.5, 3, 200), (1.1, 3, math.inf), (1.1, 2, 0)],
    ids=["it must save the wait", "slow link", "too few samples"],
)
def test_loan_pays_by_the_measured_rates(pull_s, samples, min_tokens):
    timer = measure(PullTimer(), pull_s, samples=samples)
    assert timer.min_loan_tokens(1000) == pytest.approx(min_tokens)


def test_worker_that_stopped_borrowing_tries_again_after_a_minute():
    timer = measure(PullTimer(clock := Clock()), 2)
    clock.now_s = 59
    assert timer.min_loan_tokens(1000) == math.inf
    clock.now_s = 61
    assert timer.min_loan_tokens(1000) == 0


class Lender(Peer):
    """A decode worker. Its script may also be "none", for a prompt that it has not cached."""

    def __init__(self, script):
        super().__init__(script)
        self.status = FrontEndStatus(ROLE_DECODE, 10)

    async def prefill(self, request, on_end, early):
        self.request = request
        await super().prefill(request, on_end, early)
        handoff = None if self.script == "none" else Handoff(id=self.script)
        return pb.PrefillResponse(handoff=handoff)


async def borrow(*scripts, policy="auto", share=1, cached_tokens=0, pull_s=0, **options):
    """Returns whether it borrowed, the lenders that were asked, and its failed loans."""
    status, worker = FrontEndStatus(ROLE_PREFILL, 10), Worker(id="self", lends=True)
    worker.layout.block_size = 16
    described = Member(worker=worker, status={"pace": {"mixed_tokens_per_s": 1000}})
    if pull_s:
        measure(status.pull_timer, pull_s)
    peers, lenders = list(map(Lender, scripts)), []

    async def pull(loan):
        assert sum(len(peer.pins) for peer in peers) >= 1
        if loan.response.handoff.id == "damaged":
            raise PullFailed("checksum_mismatch")

    async with contextlib.AsyncExitStack() as stack:
        for name, peer in enumerate(peers):
            peer.server, endpoint = await stack.enter_async_context(serving(peer))
            where = {"id": str(name), "incarnation": str(name), "endpoint": endpoint}
            lenders.append(pb.Lender(peer=where, share=share, will_decode=name == 1))
        stack.push_async_callback((prefills := PrefillClient(20, rpc.OPEN)).aclose)
        borrower = Borrower(prefills, status, policy, lambda: described)
        worked = await borrower.borrow(lenders, FIELDS, cached_tokens, Origin(), pull, **options)
        await until(lambda: not any(peer.pins for peer in peers))
    return worked, [p.request for p in peers if p.calls], dict(status.message().failed_loans)


@pytest.mark.parametrize(
    ("scripts", "worked", "num_asked", "failed"),
    [
        (["ok", "ok"], True, 1, {}),
        (["none", "ok"], True, 2, {"not_cached": 1}),
        ([429, "die", "ok"], False, 2, {"lender_busy": 1, "lender_unreachable": 1}),
        # The connector counts that one.
        (["damaged", "ok"], False, 1, {}),
    ],
)
async def test_two_lenders_are_asked_in_turn_and_none_stays_pinned(
    scripts, worked, num_asked, failed
):
    has_worked, asked, counted = await borrow(*scripts)
    assert (has_worked, len(asked), counted) == (worked, num_asked, failed)


async def test_lender_is_told_the_salt_the_adapter_and_whether_its_copy_is_spare():
    _, asked, _ = await borrow("none", "ok", cached_tokens=32)
    assert {(a.cache_salt, a.adapter, a.loan.min_tokens) for a in asked} == {
        ("salt", "adapter", 48)
    }
    assert [a.loan.copy_is_spare for a in asked] == [True, False]


@pytest.mark.parametrize(
    ("options", "worked"),
    [
        ({"policy": "never"}, False),
        ({"share": 0.4, "cached_tokens": 32}, False),
        ({"pull_s": 2}, False),
        ({"pull_s": 2, "policy": "always"}, True),
        ({"pull_s": 2, "policy": "never", "must": True}, True),
    ],
)
async def test_nobody_is_asked_for_a_loan_that_would_not_pay(options, worked):
    has_worked, asked, _ = await borrow("ok", **options)
    assert (has_worked, len(asked)) == (worked, worked)


async def test_loans_count_against_the_pin_cap_and_yield_to_the_lenders_own_prompts():
    budget, ended, loans = PinBudget(10), [], [ExitStack() for _ in range(3)]
    for number, loan in enumerate(loans):
        loan.callback(ended.append, number)
    assert [budget.lend(4, loan) for loan in loans] == [True, True, False]
    await asyncio.wait_for(budget.reserve(QueuedPrompt(0, 1), 5, ExitStack()), 5)
    assert ended == [1]
    waiting = asyncio.create_task(budget.reserve(QueuedPrompt(0, 1), 9, ExitStack()))
    await until(lambda: ended == [1, 0])
    assert not budget.lend(1, ExitStack())
    waiting.cancel()


@pytest.mark.parametrize(
    ("prefill_keeps_s", "decode_keeps_s", "spare"),
    [
        (math.inf, 400, ROLE_UNSPECIFIED),
        (20, 400, ROLE_PREFILL),
        (20, 20, ROLE_PREFILL),
        (math.inf, 20, ROLE_DECODE),
    ],
)
def test_copy_in_the_cache_that_forgets_sooner_is_spare(prefill_keeps_s, decode_keeps_s, spare):
    assert spare_copy(prefill_keeps_s, decode_keeps_s) == spare


def test_spare_copy_goes_first_but_for_what_others_share():
    guess = CacheGuess(1, 6, clock := Clock())
    old, spare, new, newer = (
        guess.hashes(tokens, "") for tokens in ([1, 2, 3], [1, 4, 5], [6, 7, 8], [9])
    )
    guess.remember(old)
    guess.remember(spare)
    assert guess.mark_spare(spare) == 1
    clock.now_s = 30
    guess.remember(new)
    assert [guess.cached_tokens(hashes, 9) for hashes in (old, spare)] == [3, 1]
    assert guess.keeps_s() == math.inf
    guess.remember(newer)
    assert guess.keeps_s() == 30


def test_gateway_names_the_workers_that_may_have_more_than_those_it_chose():
    members = [member(name) for name in ("d1", "d2", "d3", "p1", "p2", "p3")]
    members += [member("p-other", weights="other"), member("p-old")]
    for one in members[:-1]:
        one.worker.lends = True
    fleet = fleet_of(*members)

    def prefix(chunks, salt=""):
        return Prefix.of([bytes(256 * chunks)], salt)

    def lenders(salt=""):
        choice = fleet.pair(fleet.workers["d1"], "m", prefix(8, salt))
        assert choice.prefills[0].worker.id == "p1"
        return [(view.worker.id, round(share, 2)) for view, share in choice.lenders]

    for name, chunks in {"d1": 1, "p1": 2, "p2": 4, "p3": 2, "p-other": 8, "p-old": 8}.items():
        (view := fleet.workers[name]).remember(prefix(chunks).hashes, False, 100)
        view.tokens_in_flight = 10**6 * (name != "p1")
    assert (lenders(), lenders("salt")) == ([("p2", 0.5)], [])
    # It has the answer too, so it may have all of the prompt.
    fleet.remember(prefix(2).hashes, fleet.workers["d2"])
    assert lenders() == [("p2", 0.5), ("d2", 1)]
    fleet.workers["p2"].answers = False
    assert lenders() == [("d2", 1)]
