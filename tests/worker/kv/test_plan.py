import ctypes
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.cache import Cache, WithoutDrafter, paired
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan, PlanError, plan_pull
from kvrelay_worker.transports.process_memory import read_process
from tests.support.caches import ORDERS, ArrayCache, tensor_of

BLOCK_SIZE = 4
SOURCE, DESTINATION = ((10, 11, 12),), ((5, 2, 7),)
# Ascend keeps K and V apart, or as views of one buffer, and either may have heads or tokens first.
ASCEND_ORDERS = ["LKBNHC", "LBKNHC", "LKBHNC", "LBKHNC"]


def layout(**fields):
    return Layout(**{"group_block_sizes": [BLOCK_SIZE], "tensor_parallel_size": 1} | fields)


def read(spans):
    return b"".join(ctypes.string_at(int(address), int(size)) for address, size in spans)


def heads_of(rank, size, total):
    """As vLLM deals them out: evenly, or each to a run of ranks."""
    heads = np.arange(total) if size <= total else np.repeat(np.arange(total), size // total)
    return heads.reshape(size, -1)[rank]


@st.composite
def pulls(draw):
    total = draw(st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16, 30]))
    sizes = st.sampled_from([n for n in range(1, 17) if total % n == 0 or n % total == 0])
    num_tokens = draw(st.integers(1, 5 * BLOCK_SIZE))
    cached_blocks = draw(st.integers(0, (num_tokens - 1) // BLOCK_SIZE))
    tables = [draw(st.permutations(range(1, 7))) for _ in range(2)]
    return total, draw(sizes), draw(sizes), range(cached_blocks * BLOCK_SIZE, num_tokens), *tables


@pytest.mark.parametrize("order", ORDERS + ASCEND_ORDERS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(pulls())
def test_each_needed_byte_is_written_once_and_no_other(order, pull):
    total, source_size, size, tokens, theirs, ours = pull
    model = ArrayCache(7, order, layers=2, heads=total, content=2).kv
    sources = []
    for rank in range(source_size):
        heads = heads_of(rank, source_size, total)
        sources.append(ArrayCache(7, order, layers=2, heads=len(heads), content=2))
        sources[-1].kv[:] = model[:, :, heads]
    layouts = [layout(tensor_parallel_size=n, num_kv_heads=total) for n in (source_size, size)]
    plans = plan_pull(layouts[0], (tuple(theirs),), layouts[1], (tuple(ours),), tokens)

    assert len(plans) == size
    positions = sorted({token // BLOCK_SIZE for token in tokens})
    for rank, own_plans in enumerate(plans):
        heads = heads_of(rank, size, total)
        target = ArrayCache(7, order, seed=1, layers=2, heads=len(heads), content=2)
        expected, written_bytes = target.kv.copy(), 0
        for position in positions:
            expected[:, ours[position]] = model[:, theirs[position]][:, heads]
        for plan in own_plans:
            source = sources[plan.source_rank].cache.spans(plan.source, plan.source_heads)
            destination = target.cache.spans(plan.destination, plan.destination_heads)
            assert source[:, 1].sum() == destination[:, 1].sum()
            for (start, size_bytes), (to, _) in zip(
                *paired(source, destination, 1000), strict=True
            ):
                ctypes.memmove(int(to), int(start), int(size_bytes))
                written_bytes += size_bytes
        np.testing.assert_array_equal(target.kv, expected)
        assert written_bytes == expected[:, 0].nbytes * len(positions)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("sizes", [(4, 8), (8, 4), (6, 4)])
def test_unequal_blocks_are_matched_token_by_token(order, sizes):
    source, target = (ArrayCache(8, order, seed, tokens=size) for seed, size in enumerate(sizes))
    tables, tokens = ((5, 1, 7, 2, 3, 4), (2, 6, 3, 1, 4, 7)), range(sizes[1], 20)
    layouts = [layout(group_block_sizes=[size], splits_by_token=True) for size in sizes]
    ((plan,),) = plan_pull(layouts[0], tables[:1], layouts[1], tables[1:], tokens)
    expected = target.kv.copy()
    for token in tokens:
        (theirs, at), (ours, to) = (divmod(token, size) for size in sizes)
        expected[:, tables[1][ours], :, to] = source.kv[:, tables[0][theirs], :, at]
    sides = (source.cache, plan.source), (target.cache, plan.destination)
    read_process(os.getpid(), *(cache.spans(ids, None, plan.part_tokens) for cache, ids in sides))
    np.testing.assert_array_equal(target.kv, expected)


def test_blocks_in_falling_order_are_sorted_as_pairs():
    plans = plan_pull(layout(), ((9, 8, 7),), layout(), ((3, 2, 1),), range(12))
    assert plans == [[Plan(((7, 8, 9),), ((1, 2, 3),))]]


def test_each_group_moves_only_the_blocks_that_it_keeps():
    groups = layout(group_block_sizes=[4, 4, 512])
    source, destination = ((1, 2, 3), (0, 4, 5), (6,)), ((11, 12, 13), (0, 0, 15), (16,))
    ((plan,),) = plan_pull(groups, source, groups, destination, range(12))
    assert (plan.source, plan.destination) == (
        ((1, 2, 3), (5,), (6,)),
        ((11, 12, 13), (15,), (16,)),
    )


def test_each_stage_reads_its_own_and_readers_spread_over_copies_of_a_head():
    source, destination = (
        layout(tensor_parallel_size=size, pipeline_parallel_size=2, num_kv_heads=1)
        for size in (2, 4)
    )
    plans = plan_pull(source, SOURCE, destination, DESTINATION, range(4))
    assert [plan.source_rank for (plan,) in plans] == [0, 1, 0, 1, 2, 3, 2, 3]


@pytest.mark.parametrize(
    ("source_layout", "source", "tokens", "cause"),
    [
        (layout(group_block_sizes=[8]), SOURCE, range(4), "layouts differ"),
        (layout(tensor_parallel_size=2), SOURCE, range(4), "layouts differ"),
        (layout(), SOURCE * 2, range(4), "layouts differ"),
        (layout(), ((10,),), range(5), "too short"),
        (layout(), ((0, 11),), range(5), "has dropped a block"),
        (layout(), SOURCE, range(2, 8), "inside a block"),
    ],
)
def test_impossible_plan_is_refused(source_layout, source, tokens, cause):
    with pytest.raises(PlanError, match=cause):
        plan_pull(source_layout, source, layout(), DESTINATION, tokens)


def test_adjacent_blocks_are_one_span():
    cache = ArrayCache(8, layers=3).cache
    assert len(cache.spans(((2, 3, 4, 6),))) == 3 * 2
    assert len(cache.spans((tuple(range(8)),))) == 1
    assert len(cache.spans(((),))) == 0


@pytest.mark.parametrize("order", ORDERS)
def test_extents_cover_the_cache_once(order):
    array = ArrayCache(8, order)
    assert sum(size for _, size in array.cache.extents()) == array.kv.nbytes


def test_padding_between_pages_is_left_out():
    padded = np.arange(4 * 10, dtype=np.int16).reshape(4, 10)
    cache = Cache((tensor_of("k", padded[:, :6]),), 4)
    assert read(cache.spans(((1, 2),))) == padded[1:3, :6].tobytes()


def test_block_that_the_kernel_splits_takes_all_its_rows():
    rows = np.arange(8 * 5, dtype=np.int16).reshape(8, 5)
    cache = Cache((tensor_of("k", rows, rows_per_block=2),), 4)
    assert read(cache.spans(((3,),))) == rows[6:8].tobytes()


@pytest.mark.parametrize(("block", "heads"), [(-1, None), (8, None), (1, range(1, 3))])
def test_block_or_head_outside_the_cache_never_becomes_an_address(block, heads):
    with pytest.raises(ValueError, match=r"outside the pool|has no heads"):
        ArrayCache(8).cache.spans(((0, block),), heads)


def test_description_follows_memory_order_and_not_pool_size_or_head_count():
    def described(*arguments, **options):
        cache = ArrayCache(*arguments, **options).cache
        return cache.pages_digest(), cache.head_position()

    assert described(8, "LBHNC") == described(99, "LBHNC", heads=4)
    assert described(8, "LBHNC") != described(8, "LBNHC")
    assert described(8, "LBHNC") != described(8, "LBHNC", content=4)


def test_tensor_that_every_rank_holds_whole_is_read_whole_beside_some_heads_of_another():
    sharded, other = ArrayCache(4, layers=2, heads=2).cache.tensors
    latent = replace(other, head_axis=None, is_replicated=True)
    page_bytes = Cache((sharded,), 4).size_bytes(((1,),))
    assert Cache((sharded, latent), 4).size_bytes(((1,),), range(1)) == page_bytes * 3 // 2


def test_drafters_tensors_are_left_out_of_a_pull_from_a_worker_with_no_drafter():
    model = (memory := ArrayCache(13, layers=3)).cache
    first, middle, last = model.tensors
    source = replace(model, tensors=(first, last))
    target = replace(model, tensors=(first, replace(middle, is_drafters=True), last))
    drafting = layout(speculative_method="mtp", pages=target.pages_digest())
    drafting.pages_without_drafter = target.pages_digest(WithoutDrafter(None))
    plain = layout(pages=source.pages_digest())
    ((plan,),) = plan_pull(plain, SOURCE, drafting, SOURCE, range(9))
    ours = target, plan.destination, plan.destination_heads
    assert read(target.spans(*ours[1:])) == read(source.spans(plan.source))
    assert target.size_bytes(*ours[1:]) == memory.kv[:2, :3].nbytes
    assert checksum(*ours, 0, Check()) == checksum(source, plan.source, None, 0, Check())
    with pytest.raises(PlanError, match="layouts differ"):
        plan_pull(drafting, SOURCE, plain, SOURCE, range(9))
