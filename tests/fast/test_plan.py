import ctypes

import numpy as np
import pytest

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.cache import Cache
from kvrelay_worker.plan import Plan, PlanError, plan_pull
from tests.support.caches import ORDERS, ArrayCache, tensor_of

LAYOUT = Layout(block_size=4, tensor_parallel_size=1)
SOURCE, DESTINATION = ((10, 11, 12),), ((5, 2, 7),)


def read(spans):
    return b"".join(ctypes.string_at(int(address), int(size)) for address, size in spans)


@pytest.mark.parametrize(
    ("tokens", "source", "destination"),
    [
        (range(1), (10,), (5,)),
        (range(4), (10,), (5,)),
        (range(5), (10, 11), (5, 2)),
        (range(4, 12), (11, 12), (2, 7)),
        (range(8, 9), (12,), (7,)),
        (range(8, 8), (), ()),
    ],
)
def test_blocks_are_matched_by_token_position(tokens, source, destination):
    assert plan_pull(LAYOUT, SOURCE, LAYOUT, DESTINATION, tokens) == Plan((source,), (destination,))


def test_blocks_in_falling_order_are_sorted_as_pairs():
    plan = plan_pull(LAYOUT, ((9, 8, 7),), LAYOUT, ((3, 2, 1),), range(12))
    assert plan == Plan(((7, 8, 9),), ((1, 2, 3),))


@pytest.mark.parametrize(
    ("layout", "source", "tokens", "cause"),
    [
        (Layout(block_size=8, tensor_parallel_size=1), SOURCE, range(4), "layouts differ"),
        (LAYOUT, SOURCE * 2, range(4), "layouts differ"),
        (LAYOUT, ((10,),), range(5), "too short"),
        (LAYOUT, SOURCE, range(2, 8), "inside a block"),
    ],
)
def test_impossible_plan_is_refused(layout, source, tokens, cause):
    with pytest.raises(PlanError, match=cause):
        plan_pull(layout, source, LAYOUT, DESTINATION, tokens)


@pytest.mark.parametrize("order", ORDERS)
def test_spans_hold_exactly_the_blocks(order):
    array, blocks = ArrayCache(8, order), (5, 1, 2)
    pages = array.kv[:, blocks]
    in_memory_order = pages.swapaxes(2, 3) if "NH" in order else pages
    assert read(array.cache.spans((blocks,))) == in_memory_order.tobytes()
    assert array.cache.size_bytes((blocks,)) == pages.nbytes


def test_adjacent_blocks_are_one_span():
    cache = ArrayCache(8, layers=3).cache
    assert len(cache.spans(((2, 3, 4, 6),))) == 3 * 2
    assert len(cache.spans((tuple(range(8)),))) == 1
    assert len(cache.spans(((),))) == 0


def test_padding_between_pages_is_left_out():
    padded = np.arange(4 * 10, dtype=np.int16).reshape(4, 10)
    cache = Cache((tensor_of("k", padded[:, :6]),), 4)
    assert read(cache.spans(((1, 2),))) == padded[1:3, :6].tobytes()


def test_block_that_the_kernel_splits_takes_all_its_rows():
    rows = np.arange(8 * 5, dtype=np.int16).reshape(8, 5)
    cache = Cache((tensor_of("k", rows, rows_per_block=2),), 4)
    assert read(cache.spans(((3,),))) == rows[6:8].tobytes()


@pytest.mark.parametrize("block", [-1, 8])
def test_block_outside_the_pool_never_becomes_an_address(block):
    with pytest.raises(ValueError, match="outside the pool"):
        ArrayCache(8).cache.spans(((0, block),))


def test_pages_digest_follows_memory_order_and_not_pool_size():
    digest = ArrayCache(8, "LBHNC").cache.pages_digest()
    assert ArrayCache(99, "LBHNC").cache.pages_digest() == digest
    assert ArrayCache(8, "LBNHC").cache.pages_digest() != digest
    assert ArrayCache(8, "LBHNC", heads=4).cache.pages_digest() != digest
