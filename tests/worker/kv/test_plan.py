import ctypes
import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.fleet.pairing import layout_mismatch
from kvrelay.v1.fleet_pb2 import Layout
from kvrelay.v1.tcp_pb2 import Check
from kvrelay_worker.kv.cache import Cache, paired
from kvrelay_worker.kv.checksum import checksum
from kvrelay_worker.kv.plan import Plan, PlanError, plan_pull
from kvrelay_worker.kv.share import DRAFTER_LAYER, WHOLE, Share, Stretch
from tests.support.caches import ORDERS, ArrayCache, layout_of, tensor_of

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


@dataclass
class Side:
    """One worker's parallelism, and its block table."""

    tensor_size: int
    stages: list
    # On each rank.
    block_size: int
    context_size: int
    run_tokens: int
    table: list

    def caches(self, order, total_heads):
        """Each rank's cache, with its layers, its heads and its context-parallel rank."""
        for layers, rank in itertools.product(self.stages, range(self.tensor_size)):
            heads = heads_of(rank, self.tensor_size, total_heads)
            place = {"total_heads": total_heads, "first_head": heads[0], "first_layer": layers[0]}
            shape = len(layers), len(heads), self.block_size, 2
            yield (
                ArrayCache(14, order, rank, *shape, **place),
                layers,
                heads,
                rank % self.context_size,
            )

    def layout(self, caches):
        fields = {"group_block_sizes": [self.block_size * self.context_size]}
        if self.context_size > 1:
            fields |= {"context_parallel_size": self.context_size}
            fields |= {"context_run_tokens": self.run_tokens}
        stages = [array.cache for array, *_ in caches[:: self.tensor_size]]
        return layout_of(stages, self.tensor_size, **fields)

    def slots(self, context_rank):
        """The block and the place of each token that the rank holds, in order from its first."""
        held = (
            t for t in range(NUM_TOKENS) if t // self.run_tokens % self.context_size == context_rank
        )
        places = (divmod(count, self.block_size) for count in itertools.count())
        return {t: (self.table[block], at) for t, (block, at) in zip(held, places, strict=False)}


NUM_TOKENS = 24


@st.composite
def pulls(draw, has_kv_pairs):
    total = draw(st.sampled_from([1, 1, 1, 2, 3, 4, 6, 8, 12, 30]))

    def side():
        size = draw(st.sampled_from([n for n in range(1, 9) if total % n == 0 or n % total == 0]))
        cuts = set() if has_kv_pairs else draw(st.sets(st.integers(1, 3)))
        bounds = [0, *sorted(cuts), 2 if has_kv_pairs else 4]
        contexts = [n for n in range(1, size + 1) if size % n == 0 and 1 in (n, total)]
        return Side(
            size,
            list(itertools.starmap(range, itertools.pairwise(bounds))),
            draw(st.sampled_from([2, 4, 4, 6])),
            draw(st.sampled_from(contexts)),
            draw(st.sampled_from([1, 2])),
            draw(st.permutations(range(1, 14))),
        )

    theirs, ours = side(), side()
    num_tokens = draw(st.integers(1, NUM_TOKENS))
    first = draw(st.sampled_from(range(0, num_tokens, ours.block_size * ours.context_size)))
    return total, theirs, ours, range(first, num_tokens)


@pytest.mark.parametrize("order", ORDERS + ASCEND_ORDERS)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_every_rank_gets_its_layers_heads_and_tokens_once_whatever_the_two_parallelisms(
    order, data
):
    total, theirs, ours, tokens = data.draw(pulls(has_kv_pairs="K" in order))
    model = np.random.default_rng(0).integers(1 << 31, size=(4, total, NUM_TOKENS, 2))
    sources, targets = (list(side.caches(order, total)) for side in (theirs, ours))
    for array, layers, heads, context_rank in sources:
        for token, (block, at) in theirs.slots(context_rank).items():
            array.kv[:, block, :, at] = model[layers][:, heads, token]
    ends = (
        theirs.layout(sources),
        (tuple(theirs.table),),
        ours.layout(targets),
        (tuple(ours.table),),
    )
    plans = plan_pull(*ends, tokens)

    block_tokens = ours.block_size * ours.context_size
    filled = ours.table[tokens.start // block_tokens : -(-tokens.stop // block_tokens)]
    others = sorted(set(range(14)) - set(filled))
    for own_plans, (array, layers, heads, context_rank) in zip(plans, targets, strict=True):
        before, written = array.kv.copy(), []
        for plan in (p for p in own_plans if p.num_blocks and array.cache.views(p.share)):
            source = sources[plan.source_rank][0].cache.spans(plan.source, plan.share)
            destination = array.cache.spans(plan.destination, plan.share)
            assert source[:, 1].sum() == destination[:, 1].sum()
            for (start, size), (to, _) in zip(*paired(source, destination, 1000), strict=True):
                ctypes.memmove(int(to), int(start), int(size))
                written += range(to, to + size, 4)
        for token, (block, at) in ours.slots(context_rank).items():
            if token in tokens:
                assert (array.kv[:, block, :, at] == model[layers][:, heads, token]).all()
        assert len(written) == len(set(written))
        np.testing.assert_array_equal(array.kv[:, others], before[:, others])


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
        layout(
            tensor_parallel_size=size,
            stage_starts=[0, 5],
            pipeline_parallel_size=2,
            has_one_head=True,
        )
        for size in (2, 4)
    )
    plans = plan_pull(source, SOURCE, destination, DESTINATION, range(4))
    assert [plan.source_rank for (plan,) in plans] == [0, 0, 1, 1, 2, 2, 3, 3]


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


@pytest.mark.parametrize(
    ("block", "share"),
    [(-1, WHOLE), (8, WHOLE), (1, Share(stretch=Stretch(1, 3, 2))), (1, Share(part_tokens=(3,)))],
)
def test_block_or_head_outside_the_cache_never_becomes_an_address(block, share):
    with pytest.raises(ValueError, match=r"outside the pool|has no heads|has no parts"):
        ArrayCache(8).cache.spans(((0, block),), share)


def test_description_follows_memory_order_and_not_pool_size_or_head_count():
    def described(*arguments, **options):
        return layout_of([ArrayCache(*arguments, total_heads=4, **options).cache])

    assert described(8, "LBHNC") == described(99, "LBHNC", heads=4)
    assert layout_mismatch(described(8, "LBHNC"), described(8, "LBNHC")) == "head_position"
    assert layout_mismatch(described(8, "LBHNC"), described(8, "LBHNC", content=4)) == "pages"


def test_tensor_that_every_rank_holds_whole_is_read_once_beside_the_heads_of_another():
    sharded, other = (memory := ArrayCache(4, layers=2, heads=2)).cache.tensors
    cache = Cache((sharded, replace(other, head_axis=None, total_heads=1)), 4)
    halves = Stretch(0, 1, 2), Stretch(1, 2, 2, is_readers_first=False)
    sizes = [cache.size_bytes(((1,),), Share(stretch=half)) for half in halves]
    page_bytes = memory.kv[0, 0].nbytes
    assert sizes == [page_bytes * 3 // 2, page_bytes // 2]


def test_drafters_tensors_are_left_out_of_a_pull_from_a_worker_with_no_drafter():
    model = (memory := ArrayCache(13, layers=3)).cache
    first, middle, last = model.tensors
    source = replace(model, tensors=(first, last))
    target = replace(model, tensors=(first, replace(middle, layer=DRAFTER_LAYER), last))
    drafting = layout_of([target], speculative_method="mtp", group_block_sizes=[BLOCK_SIZE])
    plain = layout_of([source], group_block_sizes=[BLOCK_SIZE])
    ((plan,),) = plan_pull(plain, SOURCE, drafting, SOURCE, range(9))
    ours = target, plan.destination, plan.share
    assert read(target.spans(*ours[1:])) == read(source.spans(plan.source))
    assert target.size_bytes(*ours[1:]) == memory.kv[:2, :3].nbytes
    assert checksum(*ours, Check()) == checksum(source, plan.source, plan.share, Check())
    with pytest.raises(PlanError, match="layouts differ"):
        plan_pull(drafting, SOURCE, plain, SOURCE, range(9))
