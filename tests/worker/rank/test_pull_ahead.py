"""A rank that pulls ahead, against a real Owner whose engine does as each test says."""

import threading
from unittest.mock import Mock

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1.fleet_pb2 import Handoff, Layout, Worker
from kvrelay.v1.owner_pb2 import AwaitProgressResponse
from kvrelay_worker.handoff.owner import Owner, Pin
from kvrelay_worker.kv.plan import plan_pull, positions, to_tables
from kvrelay_worker.rank.orders import PullOrder
from kvrelay_worker.rank.pull_ahead import NeverPinned, pull_until_pinned
from kvrelay_worker.transports.base import PullError, RankSettings

NUM_TOKENS = 45
THEIRS, OURS = tuple(range(40, 10, -1)), tuple(range(51, 81))


class NotFound(grpc.RpcError):
    def details(self):
        return "its prompt was preempted"


def layout(block_size):
    sizes = {"group_block_sizes": [block_size], "group_row_tokens": [block_size]}
    return Layout(tensor_parallel_size=1, splits_by_token=True, **sizes)


def copies(plans):
    return [c for p in plans for c in zip(p.source[0], p.destination[0], strict=True)]


class Prefill:
    """Before each answer it takes a step: a count of blocks that are done, "preempt" or "pin"."""

    def __init__(self, steps, block_size=4):
        self.steps, self.pulled, self.fault = iter(steps), [], None
        self.layout, self.owner = layout(block_size), self
        self.table = THEIRS[: -(-NUM_TOKENS // block_size)]
        self._owner = Owner(10, lambda: 0, Mock(), 100)
        self._owner.expect(pin := Pin("r", "h", b"digest", NUM_TOKENS, computed=((),)))
        self.handoff = Handoff(id="h", secret=pin.secret, owner=Worker(layout=self.layout))
        self.readable = ()

    def AwaitProgress(self, request, timeout):
        match next(self.steps):
            case "preempt":
                self._owner.preempted("r")
                self._owner.finish("r", (self.table,))
            case "pin":
                self._owner.finish("r", (self.table,), next_token=7)
            case count:
                self.readable = self.table[:count]
                self._owner.advance("r", (self.readable,))
        if not (now := self._owner.progress(request.handoff_id, request.secret)):
            raise NotFound
        return AwaitProgressResponse(
            block_tables=to_tables(now.blocks), is_pinned=now.is_pinned, next_token=now.next_token
        )

    def pull_blocks(self, handoff, plan, transports):
        if self.fault:
            raise self.fault
        block_size = self.layout.group_block_sizes[0]
        parts = block_size // (plan.share.part_tokens_of(0) or block_size)
        assert {part // parts for part in plan.source[0]} <= set(self.readable)
        self.pulled.append(plan)

    def plans(self, tables, block_size=4, first=0):
        return plan_pull(self.layout, tables, layout(block_size), (OURS,), range(first, NUM_TOKENS))

    def pull_ahead(self, *arguments):
        plans = self.plans(positions(self.layout, NUM_TOKENS), *arguments)
        order = PullOrder("r", self.handoff, plans, ["wire"], is_ahead=True)
        return pull_until_pinned(self, order, plans[0], RankSettings(), threading.Event())


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([2, 4, 6]),
    st.sampled_from([2, 4, 6]),
    st.integers(0, 3),
    st.lists(st.integers(0, 7)).map(sorted),
)
def test_chunks_and_the_rest_add_up_to_an_ordinary_pull(theirs, ours, cached_blocks, counts):
    prefill = Prefill([*counts, "pin"], theirs)
    rest = prefill.pull_ahead(ours, cached_blocks * ours)
    (ordinary,) = prefill.plans((prefill.table,), ours, cached_blocks * ours)
    assert sorted(copies(prefill.pulled + rest.plans)) == sorted(copies(ordinary))
    assert rest.next_token == 7


def test_only_the_last_chunk_is_left_at_the_pin():
    rest = Prefill([5, 10, "pin"]).pull_ahead()
    assert sorted(copies(rest.plans)) == sorted(zip(THEIRS[10:12], OURS[10:12], strict=True))


@pytest.mark.parametrize("fault", [None, PullError("refused")], ids=["unnoticed", "read refused"])
def test_preemption_voids_the_pull_though_the_prompt_is_pinned_later(fault):
    prefill = Prefill([5, "preempt"])
    prefill.fault = fault
    with pytest.raises(NeverPinned):
        prefill.pull_ahead()


def test_failed_read_of_a_prompt_that_still_runs_is_a_failure():
    prefill = Prefill([5, 5])
    prefill.fault = PullError("cut")
    with pytest.raises(PullError, match="cut"):
        prefill.pull_ahead()


def test_pin_that_lacks_a_block_is_a_failure():
    prefill = Prefill([5, "pin"])
    prefill.table = prefill.table[:-1]
    with pytest.raises(PullError, match="not pinned every block"):
        prefill.pull_ahead()
