"""vllm-ascend's caches move over datadist, between any tensor parallelisms.

The cases `through_torch` take the path that an NPU takes. With `--npu` they run on two real ones.
"""

import contextlib

import numpy as np
import pytest

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.kv.plan import Plan, plan_pull
from kvrelay_worker.transports.base import PullError, StillWriting, TransportFailed
from tests.support import ranks
from tests.support.ascend_caches import TOKENS, AscendCache

# The blocks of the attention group and of the recurrent one, which share a pool.
THEIRS, OURS = ((1, 2, 4), (3,)), ((5, 1, 2), (4,))
HYBRID_PLAN = Plan(THEIRS, OURS)


def pulls_made(process):
    return process(ranks.run_code, "(lib.calls.count('pull'), lib.calls.clear())[0]")


def assert_holds(destination, expected):
    for actual, buffer in zip(destination(ranks.read), expected.buffers, strict=True):
        assert np.array_equal(actual, buffer)


@pytest.mark.parametrize(
    "on_device",
    [
        pytest.param(False, id="host"),
        pytest.param(True, marks=pytest.mark.slow, id="through_torch"),
    ],
)
@pytest.mark.parametrize(
    ("theirs", "prefill_size", "ours", "decode_size"),
    [
        ("GQA", 4, "GQA", 1),
        ("GQA", 8, "GQA", 2),
        ("GQA", 1, "GQA", 2),
        ("GQA", 2, "GQA", 8),
        ("GQA in 0.23", 2, "GQA in 0.23", 1),
        ("GQA in 0.23", 1, "GQA", 1),
        ("GQA, C8", 2, "GQA, C8", 1),
        ("GQA, C8", 1, "GQA, C8", 2),
        ("MLA", 8, "MLA", 1),
        ("MLA", 1, "MLA", 2),
        ("sparse", 16, "sparse", 4),
        ("sparse, C8", 4, "sparse, C8", 1),
        ("sparse, in one buffer", 1, "sparse, in one buffer", 2),
        ("hybrid", 1, "hybrid", 1),
        ("hybrid in 0.23", 1, "hybrid in 0.23", 1),
    ],
)
def test_last_rank_gets_its_heads_of_the_blocks_and_no_other_byte_changes(
    rank_processes, on_device, theirs, prefill_size, ours, decode_size
):
    source, destination = rank_processes
    rank = decode_size - 1
    expected = AscendCache(ours, decode_size, rank, 7, seed=0)
    # What this rank would hold if it had computed the blocks itself.
    computed = AscendCache(ours, decode_size, rank, 6, seed=1)
    for view, right in zip(expected.views, computed.views, strict=True):
        for block, their_block in zip(OURS[view.group], THEIRS[view.group], strict=True):
            view.block(block)[:] = right.block(their_block)
    prefill, decode = (
        Layout(tensor_parallel_size=n, splits_by_head=True, group_block_sizes=[TOKENS])
        for n in (prefill_size, decode_size)
    )
    plans = plan_pull(prefill, THEIRS[:1], decode, OURS[:1], range(3 * TOKENS))[rank]
    destination(ranks.start_ascend, (ours, decode_size, rank, 7, 0), on_device)
    for plan in [HYBRID_PLAN] if "hybrid" in ours else plans:
        cache = theirs, prefill_size, plan.source_rank, 6, 1
        endpoint = source(ranks.start_ascend, cache, on_device, len(plan.source)).endpoint
        destination(ranks.pull_and_check, endpoint, plan)
    assert_holds(destination, expected)


@contextlib.contextmanager
def hybrids(rank_processes, **settings):
    """Yields a function that pulls, in two parcels."""
    source, destination = rank_processes
    destination(ranks.start_ascend, ("hybrid", 1, 0, 7, 0), False, 2, settings)
    endpoint = source(ranks.start_ascend, ("hybrid", 1, 0, 6, 1), False, 2, settings).endpoint
    try:
        yield lambda *more: destination(ranks.pull_and_check, endpoint, HYBRID_PLAN, *more)
    finally:
        destination(ranks.run_code, "lib.faults.clear()")


def test_cache_over_the_librarys_limit_is_moved_all_the_same(rank_processes):
    source, destination = rank_processes
    destination(ranks.start_ascend, ("MLA", 1, 0, 6, 1), False)
    registration = source(ranks.start_ascend, ("MLA", 1, 0, 6, 2), False, 1, {}, 3)
    assert (
        registration.endpoint.datadist.rows,
        source(ranks.run_code, "len(lib.instance.caches)"),
    ) == ("", 1)
    destination(ranks.pull_and_check, registration.endpoint, Plan(THEIRS[:1], OURS[:1]))


def test_failed_pulls_leave_every_slot_free(rank_processes):
    with hybrids(rank_processes, pull_timeout_s=5) as pull:
        for _ in range(6):
            rank_processes[1](ranks.run_code, "lib.faults['pull'].append('LLM_PARAM_INVALID')")
            with pytest.raises(TransportFailed, match="PARAM_INVALID"):
                pull()
        pulls_made(rank_processes[1])
        pull()
        assert pulls_made(rank_processes[1]) == 2


def test_read_that_cannot_be_stopped_costs_a_slot_and_no_block(rank_processes):
    with hybrids(rank_processes) as pull:
        faults = "{'pull': ['LLM_TIMEOUT'], 'force unlink': ['LLM_UNLINK_FAILED']}"
        rank_processes[1](ranks.run_code, f"lib.faults.update({faults})")
        with pytest.raises(TransportFailed, match="could not stop") as raised:
            pull()
        assert not isinstance(raised.value, StillWriting)
        assert rank_processes[1](ranks.count_free_slots) == 3


def test_parcel_that_is_read_after_its_source_gave_up_is_not_trusted(rank_processes):
    """Its slot may hold another handoff's bytes by then. No checksum is needed to notice."""
    with hybrids(rank_processes, pull_timeout_s=1, verify="off") as pull:
        pull()
        with pytest.raises(PullError, match=r"closed|reset|pipe"):
            pull([0, 1.5])
