"""The real pins, pulls and ranks, under a fake clock and a network that does its worst.

Only the engine's memory and the wire are stood in for. Reads are one-sided, as over RDMA, so
nothing but the owner's confirmation stands between a freed block and the client.
"""

import contextlib
import itertools
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.fleet_pb2 import Handoff, Layout, Worker
from kvrelay_worker.handoff.claimant import Claimant, Pull, State
from kvrelay_worker.handoff.owner import Owner, Pin
from kvrelay_worker.kv.plan import to_tables
from kvrelay_worker.rank.orders import PullOrder
from kvrelay_worker.rank.rank import Rank
from kvrelay_worker.transfer_params import pull_request
from kvrelay_worker.transports.base import NotConfirmed, RankSettings
from kvrelay_worker.transports.grants import Refused
from tests.support.caches import ArrayCache

LEASE_S, POOL, NUM_RANKS = 10, range(1, 7), 2
LAYOUT = Layout(group_block_sizes=[4], tensor_parallel_size=NUM_RANKS)
WORKER = Worker(layout=LAYOUT, transports=["wire"])
CACHE = ArrayCache(8).cache
ENDINGS = Counter()
INDEX = st.integers(0, 7)
# What may happen between any two steps of a pull.
MEANWHILE = st.sampled_from([*["nothing"] * 12, "expiry", "late message", "owner crash"])


def pick(items, index):
    return items[index % len(items)]


class Handoffs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.names = 0, itertools.count()
        self.records, self.messages, self.stack = [], [], contextlib.ExitStack()
        self.start_prefill()
        self.start_decode()

    def start_prefill(self):
        self.owner = Owner(LEASE_S, lambda: self.now, Mock(), len(POOL))
        ranks = (Rank([], RankSettings(), CACHE) for _ in range(NUM_RANKS))
        self.ranks = [self.stack.enter_context(contextlib.closing(rank)) for rank in ranks]
        # The blocks that vLLM holds for each pin, and the sequence whose KV is in each block.
        self.pins, self.kv, self.unpinned_by = {}, {}, Counter()

    @property
    def held(self):
        return set(itertools.chain(*self.pins.values()))

    def start_decode(self):
        self.started, self.orders, self.results, self.reads = [], [], [], {}
        self.claimant = Claimant(
            WORKER, SimpleNamespace(started=self.started.append, ended=Mock()), True
        )

    @precondition(lambda self: len(POOL) - len(self.held) >= 2)
    @rule(cancelled=st.sampled_from([False, False, True]))
    def prefill(self, cancelled):
        self.pin(self.compute(), cancelled)

    @precondition(lambda self: len(POOL) - len(self.held) >= 2)
    @rule()
    def stop_to_move(self):
        """No call holds such a pin, so its lease is short."""
        self.pin(self.compute(), lease_s=1)

    @precondition(lambda self: self.kv)
    @rule(index=INDEX)
    def lend(self, index):
        """The blocks may be free, or shared with other pins. Its lender may end it at any time."""
        sequence = pick(sorted(set(self.kv.values())), index)
        if len(blocks := [block for block in POOL if self.kv.get(block) == sequence]) == 2:
            self.pin(blocks, is_loan=True)

    def compute(self):
        blocks = [block for block in POOL if block not in self.held][:2]
        self.kv |= dict.fromkeys(blocks, f"s{next(self.names)}")
        return blocks

    def pin(self, block_ids, cancelled=False, **fields):
        name, blocks = f"p{next(self.names)}", (tuple(block_ids),)
        self.owner.expect(Pin(name, name, self.kv[block_ids[0]].encode(), 8, **fields))
        self.owner.grant(name, blocks)
        self.messages.append(lambda: self.owner.cancel(name))
        if cancelled:
            self.messages[-1]()
        self.prefill_step()  # It brings the ranks the grant.
        if pin := self.owner.finish(name, blocks):
            self.pins[name] = block_ids
            record = Handoff(
                id=pin.handoff_id,
                secret=pin.secret,
                digest=pin.digest,
                owner=WORKER,
                block_tables=to_tables(blocks),
                is_loan=pin.is_loan,
            )
            self.records.append(record)
            self.messages.append(lambda: self.owner.pulled(record.id))
            self.messages.append(lambda: self.owner.renew(record.id, record.secret))
            self.messages.append(lambda: self.owner.release(record.id, record.secret))

    @rule()
    def prefill_step(self):
        orders = self.owner.take_orders()
        for rank in self.ranks:
            rank.start_step(orders)
            rank.end_step()
            self.unpinned_by.update(rank.take_unpinned())
        assert max(self.unpinned_by.values(), default=0) <= NUM_RANKS, "unpinned twice"
        for name in list(self.pins):
            if self.unpinned_by[name] == NUM_RANKS:
                self.owner.freed(name)
                del self.pins[name]

    @rule(seconds=st.sampled_from([1, LEASE_S]))
    def wait(self, seconds):
        self.now += seconds
        self.owner.expire()

    @precondition(lambda self: self.messages)
    @rule(index=INDEX)
    def deliver(self, index):
        """A message is never used up, so it comes late, often, or not at all."""
        pick(self.messages, index)()

    @precondition(lambda self: self.records)
    @rule(index=INDEX, claim_lost=st.sampled_from([False, False, True]))
    def decode(self, index, claim_lost):
        name, record = f"d{next(self.names)}", pick(self.records, -1 - index)
        self.claimant.expect(name, Pull(pull_request(record), record.digest, 8))
        pull = next(pull for pull in self.started if name in pull.request_ids)
        if claim_lost:
            self.claimant.not_claimed(pull, Fallback.CLAIM_FAILED)
        self.claimant.claimed(pull, record)
        if num_tokens := self.claimant.tokens_to_load(name, 0):
            self.claimant.load(name, ((1, 2),), num_tokens)
        pulls = [order for order in self.claimant.take_orders() if isinstance(order, PullOrder)]
        self.orders += itertools.product(pulls, range(NUM_RANKS))
        self.messages.append(partial(self.claimant.finish, name))

    @precondition(lambda self: self.orders)
    @rule(data=st.data())
    def pull(self, data):
        order, number = self.orders.pop(0)
        reads = self.reads.setdefault(order.request_id, [])

        def pull_blocks(handoff, plan, transports):
            for block in plan.source[0]:
                self.meanwhile(data)
                reads.append(block in self.held and self.kv[block] == handoff.digest.decode())
            self.meanwhile(data)
            self.confirm(data, handoff, plan)
            return "wire"

        peer = Mock(pull_blocks=pull_blocks)
        with contextlib.closing(Rank([], RankSettings(rank=number), CACHE)) as rank:
            rank._peers.use = lambda handoff: contextlib.nullcontext(peer)
            rank._run(order, lambda: None, contextlib.nullcontext())
            (result,) = rank.take_results()
        assert result.failure in (None, Fallback.NOT_CONFIRMED)
        assert result.failure or all(reads[-2:]), "accepted a read from a block that was unpinned"
        self.claimant.report(result)

    @precondition(lambda self: len(POOL) - len(self.held) >= 2)
    @rule(data=st.data(), is_loan=st.booleans())
    def whole_handoff(self, data, is_loan):
        """Steps drawn one at a time would seldom get this far."""
        self.prefill(cancelled=False)
        if is_loan:
            self.pin(self.records[-1].block_tables[0].block_ids, is_loan=True)
        self.decode(0, claim_lost=False)
        while self.orders:
            self.pull(data)

    def confirm(self, data, handoff, plan):
        """Asks the source's rank as the check does, though the call or its answer may be lost."""
        grants = self.ranks[plan.source_rank]._grants
        try:
            with grants.reading(handoff.id, handoff.secret, plan.source, {0: 1}, Mock()):
                pass
        except Refused:
            raise NotConfirmed from None
        if data.draw(st.sampled_from([*["answered"] * 4, "lost"])) == "lost":
            raise NotConfirmed

    def meanwhile(self, data):
        event = data.draw(MEANWHILE)
        if event == "expiry":
            self.wait(LEASE_S)
        elif event == "late message":
            self.deliver(data.draw(INDEX))
        elif event == "owner crash":
            self.start_prefill()
        self.prefill_step()

    @rule(role=st.sampled_from(["prefill", "decode"]))
    def crash(self, role):
        (self.start_prefill if role == "prefill" else self.start_decode)()

    @invariant()
    def pulled_blocks_are_the_prompts_own(self):
        for pull in self.started:
            if pull.state is State.PULLED:
                reads = self.reads[pull.results[0].request_id]
                assert reads == [True] * 2 * NUM_RANKS

    @invariant()
    def blocks_add_up(self):
        assert self.owner.pinned_blocks() == sum(map(len, self.pins.values()))

    def teardown(self):
        ENDINGS.update((pull.state, pull.is_loan) for pull in self.started)
        self.wait(LEASE_S)
        self.prefill_step()
        self.stack.close()
        assert (self.pins, self.owner.pinned_blocks()) == ({}, 0), "stayed pinned"


class WithoutConfirmation(Handoffs):
    def confirm(self, data, handoff, plan):
        pass


def run(machine, max_examples):
    quick = settings(
        max_examples=max_examples,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(machine, settings=quick)


@pytest.mark.parametrize("max_examples", [100, pytest.param(800, marks=pytest.mark.slow)])
def test_no_stale_read_is_accepted_and_every_block_is_unpinned_once(max_examples):
    ENDINGS.clear()
    run(Handoffs, max_examples)
    assert set(itertools.product([State.PULLED, State.FAILED], [False, True])) <= set(ENDINGS)


def test_machine_finds_a_stale_read_when_the_confirmation_is_removed():
    with pytest.raises(AssertionError, match="accepted a read from a block that was unpinned"):
        run(WithoutConfirmation, 100)
