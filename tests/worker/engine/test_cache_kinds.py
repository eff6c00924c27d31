"""Plans for each kind of cache, between two of vLLM's own block managers. No engine starts.

Several of these kinds run only on accelerators, so this is all that shows their plans right.
"""

import math
from types import SimpleNamespace

import pytest
import torch
from vllm.sampling_params import SamplingParams
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvrelay.v1.fleet_pb2 import Layout
from kvrelay_worker.kv.plan import plan_pull, state_block
from kvrelay_worker.vllm_groups import cache_groups, handoff_block_sizes, handoff_tables

MAX_LEN = 256
PAGE = {"block_size": 16, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
STATE = {"shapes": ((1,),), "dtypes": (torch.float32,)}
FULL, LATENT = specs.FullAttentionSpec(**PAGE), specs.MLAAttentionSpec(**PAGE)
PLAIN_STATE = specs.MambaSpec(block_size=MAX_LEN, **STATE)
CACHED_STATE = specs.MambaSpec(block_size=16, mamba_cache_mode="align", **STATE)


def drafted(spec):
    return specs.MambaSpec(**vars(spec) | {"num_speculative_blocks": 2})


class Engine:
    def __init__(self, kinds, context_ranks):
        groups = [specs.KVCacheGroupSpec([str(n)], kind) for n, kind in enumerate(kinds)]
        cache = specs.KVCacheConfig(500, [], groups)
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(decode_context_parallel_size=context_ranks),
            model_config=SimpleNamespace(max_model_len=MAX_LEN),
            speculative_config=None,
        )
        self.groups = cache_groups(config, cache)
        sizes = handoff_block_sizes(self.groups)
        self.layout = Layout(tensor_parallel_size=1, group_block_sizes=sizes)
        step = math.lcm(*(group.block_size for group in self.groups))
        self.manager = KVCacheManager(
            cache, MAX_LEN, step, step, enable_caching=False, dcp_world_size=context_ranks
        )

    def tables(self):
        return tuple(map(tuple, self.manager.get_block_ids("r")))

    def block_of(self, group, token):
        """Where vLLM's kernels look for a token's KV, or for the state after it. 0: nowhere."""
        manager, table = self.manager.coordinator.single_type_managers[group], self.tables()[group]
        is_ring = isinstance(manager.kv_cache_spec, specs.CircularBufferSpec)
        return table[0 if is_ring else token // manager.block_size]


def request(num_tokens):
    return Request("r", [1] * num_tokens, SamplingParams(), None)


@pytest.mark.parametrize("num_tokens", [1, 15, 16, 17, 64, 65, 200])
@pytest.mark.parametrize(
    ("theirs", "ours", "context_ranks"),
    [
        pytest.param([LATENT], None, 4, id="context parallelism"),
        pytest.param(
            [FULL, specs.ChunkedLocalAttentionSpec(**PAGE, attention_chunk_size=64)],
            None,
            1,
            id="chunks",
        ),
        pytest.param(
            [
                specs.MLAAttentionSpec(**PAGE | {"block_size": 64}, tokens_per_state=4),
                specs.SlidingWindowMLASpec(**PAGE, sliding_window=32),
                specs.SlidingWindowMLASpec(**PAGE | {"block_size": 4}, sliding_window=8),
            ],
            None,
            1,
            id="compressed, with windows",
        ),
        pytest.param(
            [LATENT, specs.CircularBufferSpec(**PAGE | {"block_size": 8})], None, 1, id="ring"
        ),
        pytest.param([FULL, CACHED_STATE], None, 1, id="cached state"),
        pytest.param([FULL, PLAIN_STATE], [FULL, CACHED_STATE], 1, id="cached on decode"),
        pytest.param([FULL, CACHED_STATE], [FULL, PLAIN_STATE], 1, id="cached on prefill"),
        pytest.param([FULL, drafted(PLAIN_STATE)], [FULL, drafted(CACHED_STATE)], 1, id="drafts"),
    ],
)
def test_each_block_that_decode_will_read_gets_prefills(theirs, ours, context_ranks, num_tokens):
    prefill, decode = Engine(theirs, context_ranks), Engine(ours or theirs, context_ranks)
    prompt = request(num_tokens)
    while left := num_tokens - prompt.num_computed_tokens:
        assert prefill.manager.allocate_slots(prompt, min(left, 48))
        prompt.num_computed_tokens += min(left, 48)
    prefill.manager.remove_skipped_blocks("r", num_tokens)
    decode.manager.block_pool.get_new_blocks(100)  # So that the two sides' ids differ.
    assert decode.manager.allocate_slots(
        request(num_tokens + 1), 0, num_external_computed_tokens=num_tokens, delay_cache_blocks=True
    )

    source = handoff_tables(prefill.groups, prefill.tables(), range(num_tokens - 1, num_tokens))
    destination = handoff_tables(decode.groups, decode.tables(), tokens := range(num_tokens))
    ((plan,),) = plan_pull(prefill.layout, source, decode.layout, destination, tokens)
    for group, kind in enumerate(theirs):
        needed = tokens[-1:] if isinstance(kind, specs.MambaSpec) else tokens
        pairs = {
            (prefill.block_of(group, token), decode.block_of(group, token)) for token in needed
        }
        expected = sorted(pair for pair in pairs if pair[1])
        assert list(zip(plan.source[group], plan.destination[group], strict=True)) == expected
    assert plan.num_blocks


def test_state_is_not_pulled_beside_a_checkpoint_that_would_stay_unfilled():
    assert state_block((0, 0, 7, 8), 16, range(40)) == (7,)
    assert state_block((5, 0, 7, 8), 16, range(16, 40)) == (7,)
    assert state_block((0, 6, 7, 8), 16, range(16, 40)) == ()
