from unittest.mock import Mock

import pytest

from kvrelay.fleet.reasons import Fallback, LocalPrefill
from kvrelay.v1.control_pb2 import PullRequest
from kvrelay.v1.fleet_pb2 import Handoff, Layout, Worker
from kvrelay_worker.handoff.claimant import Claimant, Pull, State
from kvrelay_worker.kv.plan import Plan, to_tables
from kvrelay_worker.rank.orders import FailOrder, PullResult

BLOCKS = ((1, 2, 3),)


class Table:
    """A prompt of 11 tokens, in blocks of 4, of which decode wants 10."""

    def __init__(self, request_ids=("r",), num_ranks=1, fails_unclaimed=True):
        layout = Layout(group_block_sizes=[4], tensor_parallel_size=num_ranks)
        self.owner = Worker(id="p", layout=layout, transports=["tcp"])
        self.listener = Mock()
        self.claimant = Claimant(
            Worker(layout=layout, transports=["tcp"]), self.listener, fails_unclaimed
        )
        for request_id in request_ids:
            self.arrive(request_id)
        self.pull = self.listener.started.call_args.args[0]

    def arrive(self, request_id, digest=b"digest"):
        parent_id = None if request_id in ("r", "replay") else "parent"
        self.claimant.expect(request_id, Pull(PullRequest(handoff_id="h"), digest, 10, parent_id))

    def claim(self, digest=b"digest", blocks=(7, 8, 9)):
        tables = to_tables((blocks,))
        handoff = Handoff(id="h", owner=self.owner, digest=digest, block_tables=tables)
        self.claimant.claimed(self.pull, handoff)
        return self

    def load(self, request_id="r", cached=0):
        self.claimant.load(request_id, BLOCKS, self.claimant.tokens_to_load(request_id, cached))
        return self.claimant.take_orders()

    def assert_ended(self, state, fallbacks=(), local_prefills=()):
        counters = self.claimant.counters()
        assert self.pull.state is state
        assert dict(counters.fallbacks) == dict.fromkeys(fallbacks, 1)
        assert dict(counters.local_prefills) == dict.fromkeys(local_prefills, 1)
        assert counters.pulls == (state is State.PULLED)
        self.listener.ended.assert_called_once_with(self.pull)


def test_request_waits_for_its_claim_and_then_pulls_what_it_lacks():
    table = Table()
    assert table.claimant.tokens_to_load("r", 4) is None
    assert table.claim().claimant.tokens_to_load("r", 4) == 6
    (order,) = table.load(cached=4)
    assert order.plans == [[Plan(((8, 9),), ((2, 3),))]]
    table.claimant.report(PullResult("r", size_bytes=100))
    table.assert_ended(State.PULLED)
    counters = table.claimant.counters()
    assert (counters.pulled_blocks, counters.pulled_bytes, table.pull.cached_tokens) == (2, 100, 4)


def test_request_without_a_handoff_loads_nothing():
    assert Table().claimant.tokens_to_load("another", 0) == 0


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_one_failed_rank_fails_the_pull_once_all_have_reported(failing_rank):
    table = Table(num_ranks=2).claim()
    table.load()
    for rank in range(2):
        assert table.pull.state is State.PULLING
        table.claimant.report(
            PullResult("r", Fallback.NOT_CONFIRMED if rank == failing_rank else None)
        )
    table.assert_ended(State.FAILED, [Fallback.NOT_CONFIRMED])


@pytest.mark.parametrize("fault", ["digest", "layout", "short table"])
def test_unfit_record_is_never_pulled(fault):
    table = Table()
    if fault == "layout":
        table.owner.layout.kv_dtype = "bfloat16"
    table.claim(**{"digest": {"digest": b"other"}, "short table": {"blocks": (7,)}}.get(fault, {}))
    assert table.load() == [FailOrder("r")]
    table.claimant.report(PullResult("r", Fallback.CLAIM_FAILED))
    reason = Fallback.IDENTITY_MISMATCH if fault == "digest" else Fallback.LAYOUT_MISMATCH
    table.assert_ended(State.FAILED, [reason])


@pytest.mark.parametrize("reason", [Fallback.CLAIM_FAILED, LocalPrefill.NOT_PREFILLED])
def test_without_a_front_end_an_unclaimed_prompt_is_simply_computed(reason):
    table = Table(fails_unclaimed=False)
    table.claimant.not_claimed(table.pull, reason)
    assert table.claimant.tokens_to_load("r", 0) == 0
    table.claimant.run("r", 0, preempted=False)
    if isinstance(reason, Fallback):
        table.assert_ended(State.FAILED, fallbacks=[reason])
    else:
        table.assert_ended(State.NOT_NEEDED, local_prefills=[reason])
    table.arrive("replay")
    assert table.listener.started.call_count == 2


def test_prompt_that_is_all_cached_needs_no_pull():
    table = Table().claim()
    assert table.claimant.tokens_to_load("r", 10) == 0
    table.claimant.run("r", 10, preempted=False)
    table.assert_ended(State.NOT_NEEDED, local_prefills=["cached_prompt"])


@pytest.mark.parametrize("stage", range(3), ids=["claiming", "claimed", "pulling"])
def test_abort_is_no_fallback_and_late_news_is_ignored(stage):
    table = Table()
    for step in [table.claim, table.load][:stage]:
        step()
    table.claimant.finish("r")
    table.claim()
    table.claimant.not_claimed(table.pull, Fallback.CLAIM_FAILED)
    table.claimant.report(PullResult("r", Fallback.PULL_FAILED))
    table.assert_ended(State.ABANDONED)


@pytest.mark.parametrize("aborted_first", [False, True])
def test_quarantined_blocks_are_counted_once_and_outlive_their_request(aborted_first):
    table = Table(num_ranks=2).claim()
    table.load()
    if aborted_first:
        table.claimant.finish("r")
    for _ in range(2):
        table.claimant.report(PullResult("r", Fallback.PULL_FAILED, quarantined_blocks=3))
    assert table.pull.state is (State.ABANDONED if aborted_first else State.FAILED)
    table.claimant.finish("r")
    assert table.claimant.counters().quarantined_blocks == 3
    table.claimant.settled("r")
    assert table.claimant.counters().quarantined_blocks == 0


def test_preempted_request_recomputes_and_is_counted():
    table = Table().claim()
    table.load()
    table.claimant.report(PullResult("r"))
    table.claimant.run("r", 0, preempted=False)
    assert table.claimant.tokens_to_load("r", 0) == 0
    table.claimant.run("r", 0, preempted=True)
    table.assert_ended(State.PULLED, local_prefills=["preempted"])


def test_siblings_wait_until_the_one_pull_has_reached_the_prefix_cache():
    table = Table(["0", "1"]).claim()
    assert len(table.load("0")) == 1
    assert table.claimant.tokens_to_load("1", 0) is None
    table.claimant.report(PullResult("0"))
    assert table.claimant.tokens_to_load("1", 0) is None
    table.claimant.run("0", 0, preempted=False)
    assert table.claimant.tokens_to_load("1", 8) == 0
    table.claimant.run("1", 8, preempted=False)
    for request_id in "0", "1":
        table.claimant.finish(request_id)
    table.arrive("late")
    assert table.claimant.tokens_to_load("late", 8) == 0
    table.assert_ended(State.PULLED)
    table.arrive("replay")
    assert table.claimant.tokens_to_load("replay", 8) is None


def test_siblings_count_as_pulling_only_while_their_pull_runs():
    table = Table(["0", "1", "2"]).claim()
    assert table.claimant.num_pulling() == 0
    table.load("0")
    assert table.claimant.num_pulling() == 3
    table.claimant.finish("2")
    assert table.claimant.num_pulling() == 2
    table.claimant.report(PullResult("0"))
    assert table.claimant.num_pulling() == 0


def test_sibling_does_not_wait_for_a_leader_that_was_aborted():
    table = Table(["0", "1"]).claim()
    table.load("0")
    table.claimant.finish("0")
    assert table.claimant.tokens_to_load("1", 0) == 0


def test_another_prompt_with_the_same_handle_does_not_share_the_pull():
    table = Table().claim()
    table.arrive("other", digest=b"another prompt")
    assert table.claimant.tokens_to_load("other", 0) is None
    assert table.listener.started.call_count == 2


def pulling_ahead(num_ranks=1):
    table = Table(num_ranks=num_ranks)
    record = Handoff(id="h", owner=table.owner, digest=b"digest", num_tokens=11)
    table.pull.asked = PullRequest(handoff_id="h", digest=b"digest", record=record)
    table.claimant.claimed(table.pull, record)
    return table


def test_pull_ahead_is_planned_by_position_and_counts_what_every_rank_had_early():
    table = pulling_ahead(num_ranks=2)
    (order,) = table.load(cached=4)
    assert order.is_ahead
    assert (order.plans[0][0].source, order.plans[0][0].destination) == (((2, 3),), ((2, 3),))
    assert table.claimant.report(PullResult("r", ahead_blocks=2)) is None
    assert table.claimant.report(PullResult("r", ahead_blocks=1)) is table.pull
    table.assert_ended(State.PULLED)
    assert table.claimant.counters().pulled_ahead_blocks == 1


@pytest.mark.parametrize("cause", ["never pinned", "all cached"])
def test_void_pull_ahead_counts_as_nothing(cause):
    table = pulling_ahead(num_ranks=2)
    if cause == "never pinned":
        table.load()
        table.claimant.report(PullResult("r"))  # The other rank alone makes it void.
        table.claimant.report(PullResult("r", Fallback.PULL_FAILED, is_void=True))
    else:
        table.claimant.run("r", 10, preempted=False)
    table.assert_ended(State.ABANDONED)
    assert table.pull.is_void
