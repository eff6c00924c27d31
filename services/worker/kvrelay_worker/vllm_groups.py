"""vLLM's KV cache groups, in one form for all of its releases, and what a handoff takes of each."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.plan import ONE_BLOCK, state_block


class Keeps(Enum):
    """Which tokens' state a cache group keeps."""

    ALL = auto()
    # The latest tokens: a sliding window, or the current chunk of chunked local attention.
    WINDOW = auto()
    # One state that every token overwrites, as in Mamba and linear attention.
    RECURRENT_STATE = auto()
    # One block for each sequence, which its latest tokens go round.
    RING = auto()


_KEEPS = {
    "FullAttention": Keeps.ALL,
    "SlidingWindow": Keeps.WINDOW,
    "ChunkedLocalAttention": Keeps.WINDOW,
    "Mamba": Keeps.RECURRENT_STATE,
    "CircularBuffer": Keeps.RING,
}
_LATEST_STATE = (Keeps.RECURRENT_STATE, Keeps.RING)


@dataclass(frozen=True)
class Group:
    """One KV cache group: layers that share a block table."""

    # vLLM's name for this kind of cache.
    kind: str
    # None for a kind that kvrelay does not know.
    keeps: Keeps | None
    # The tokens that one entry of a block table stands for, over all context-parallel ranks.
    block_size: int
    # Each layer's KVCacheSpec, by name.
    specs: dict[str, Any]


def cache_groups(config: VllmConfig, cache_config: KVCacheConfig) -> list[Group]:
    """The engine's groups, read from their specs (up to vLLM 0.32) or their managers (0.35)."""
    groups = []
    for group in cache_config.kv_cache_groups:
        if hasattr(group, "manager_cls"):
            kind = group.manager_cls
            shared = group
            specs = group.kv_cache_specs
        else:
            shared = group.kv_cache_spec
            own = getattr(shared, "kv_cache_specs", {})
            specs = {name: own.get(name, shared) for name in group.layer_names}
            kind = type(next(iter(own.values()), shared))
        # vLLM keeps some kinds outside the device's pool, or rebuilds them after a load.
        is_apart = getattr(group, "host_resident", False)
        is_apart = is_apart or not getattr(group, "enable_kv_transfer", True)
        keeps = None if is_apart else keeps_of(kind)
        block_size = shared.block_size
        if getattr(shared, "dcp_sharded", keeps is Keeps.ALL):
            block_size *= config.parallel_config.decode_context_parallel_size
        groups.append(Group(kind.__name__, keeps, block_size, dict(specs)))
    return groups


def keeps_of(kind: type) -> Keeps | None:
    """What a class of spec or manager keeps, by the nearest of its bases that kvrelay knows."""
    names = (re.sub("(Spec|Manager)$", "", base.__name__) for base in kind.__mro__)
    return next((_KEEPS[name] for name in names if name in _KEEPS), None)


def handoff_block_sizes(groups: list[Group]) -> list[int]:
    """Each group's block size in a handoff, for Layout.group_block_sizes."""
    return [ONE_BLOCK if group.keeps in _LATEST_STATE else group.block_size for group in groups]


def handoff_tables(groups: list[Group], tables: Blocks, tokens: range) -> Blocks:
    """What a handoff of `tokens` takes of vLLM's block tables: of a state, only the latest."""
    return tuple(
        state_block(table, group.block_size, tokens)
        if group.keeps is Keeps.RECURRENT_STATE
        else table
        for group, table in zip(groups, tables, strict=True)
    )


def settled_blocks(groups: list[Group], tables: Blocks, num_tokens: int) -> Blocks:
    """The blocks that no token after the first `num_tokens` will change or drop."""
    return tuple(
        table[: num_tokens // group.block_size] if group.keeps is Keeps.ALL else ()
        for group, table in zip(groups, tables, strict=True)
    )


def has_latest_state(groups: list[Group]) -> bool:
    """Whether some group overwrites its state, and so has none for an earlier token."""
    return any(group.keeps in _LATEST_STATE for group in groups)


def bytes_per_token(groups: list[Group]) -> float:
    """The KV of one token on one rank, in a tier that keeps every block of every group."""
    return float(
        sum(spec.page_size_bytes / g.block_size for g in groups for spec in g.specs.values())
    )
