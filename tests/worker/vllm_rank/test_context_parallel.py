"""The plan's idea of context parallelism is vLLM's, which cannot run it on a CPU."""

import pytest
import torch
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.kv.plan import plan_pull

BLOCK_SIZE = 8


def layout(size, run_tokens):
    made = Layout(tensor_parallel_size=4, has_one_head=True, splits_by_token=True)
    made.group_block_sizes.append(BLOCK_SIZE * size)
    made.group_row_tokens.append(BLOCK_SIZE)
    if size > 1:
        made.context_parallel_size, made.context_run_tokens = size, run_tokens
    return made


def held_by(rank, size, run_tokens, num_tokens):
    """A rank's tokens in the order of its slots: those at which vLLM's count for it rises."""
    counts = get_dcp_local_seq_lens(torch.arange(num_tokens + 1), size, rank, run_tokens)
    return counts.diff().nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("theirs", "ours"), [((4, 1), (2, 1)), ((1, 1), (4, 2)), ((2, 8), (1, 1)), ((2, 4), (4, 2))]
)
def test_each_slot_is_filled_from_the_slot_that_has_its_token(theirs, ours):
    table, num_tokens = (tuple(range(1, 9)),), 64
    plans = plan_pull(layout(*theirs), table, layout(*ours), table, range(num_tokens))
    for rank, own_plans in enumerate(plans):
        filled = {}
        for plan in own_plans:
            held = held_by(plan.source_rank % theirs[0], *theirs, num_tokens)
            (part,) = plan.share.part_tokens
            for source, destination in zip(*plan.source, *plan.destination, strict=True):
                for n in range(-BLOCK_SIZE, part - BLOCK_SIZE):  # Block 0 is in no table.
                    filled[destination * part + n] = held[source * part + n]
        assert filled == dict(enumerate(held_by(rank % ours[0], *ours, num_tokens)))
