"""What the connector does to vLLM's prefix cache, on the scheduler's thread.

It holds cached blocks for loans, and has copies that another worker now holds evicted first.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.vllm_patches.scheduler import evict_next, hold_blocks, release_blocks

# With more empty blocks than this share, a cache evicts nothing, so the order does not matter.
_MAX_EMPTY_SHARE = 0.1
_MAX_EMPTY_BLOCKS = 4096
# With steps in flight, vLLM frees a request's blocks this many steps after it ends, at most.
_MAX_DELAY_STEPS = 3


class PrefixCache:
    """vLLM's prefix cache, as loans and spare copies use it."""

    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._max_empty = min(_MAX_EMPTY_BLOCKS, int(self._pool.num_gpu_blocks * _MAX_EMPTY_SHARE))
        # vLLM's block objects, by the handoff id of their loan.
        self._held: dict[str, list[Any]] = {}
        # Each marked block, its hash then (which changes if it is reused), and its age in steps.
        self._spare: list[tuple[Any, Any, int]] = []

    def hold(self, handoff_id: str, request: Request, min_tokens: int) -> tuple[Blocks, int]:
        """Keeps the request's cached prefix from eviction, and returns its blocks and length.

        The length is 0, and nothing is held, if the prefix is shorter than `min_tokens`.
        """
        found, num_tokens, *_ = self._manager.get_computed_blocks(request)
        if num_tokens < min_tokens:
            return (), 0
        # A sliding window leaves placeholders, which are no one's to hold.
        blocks = [block for block in itertools.chain(*found.blocks) if not block.is_null]
        hold_blocks(self._pool, blocks)
        self._held[handoff_id] = blocks
        return tuple(map(tuple, found.get_block_ids())), num_tokens

    def release(self, handoff_id: str) -> None:
        """Frees a loan's blocks. Does nothing for any other handoff."""
        release_blocks(self._pool, self._held.pop(handoff_id, []))

    def loans_in_the_way(self, blocks_needed: float) -> list[str]:
        """The loans whose end would free blocks, if fewer than `blocks_needed` are free."""
        if not self._held or self._pool.get_num_free_blocks() >= blocks_needed:
            return []
        # Loans of one prefix share blocks, which are freed only if all of those loans end.
        loans_of = Counter(block.block_id for blocks in self._held.values() for block in blocks)
        return [
            handoff_id
            for handoff_id, blocks in self._held.items()
            if any(block.ref_cnt == loans_of[block.block_id] for block in blocks)
        ]

    def note_spare(self, block_ids: Iterable[int]) -> None:
        """Marks a sequence's blocks, given in order, to be evicted first once they are free."""
        blocks = [self._pool.blocks[block_id] for block_id in block_ids]
        self._spare += [(b, b.block_hash, 0) for b in reversed(blocks) if b.block_hash]

    def step_began(self) -> None:
        """Acts on the marked blocks that are free by now, and forgets those that stay in use.

        Such a block belongs to another request too, and so is not spare.
        """
        if not self._spare:
            return
        self.evict_spare_first()
        self._spare = [(b, was, age + 1) for b, was, age in self._spare if age < _MAX_DELAY_STEPS]

    def evict_spare_first(self) -> None:
        """Moves the free marked blocks to the front of the eviction order. They stay cached."""
        if not self._spare:
            return
        noted = [(block, was, age) for block, was, age in self._spare if block.block_hash == was]
        self._spare = [(block, was, age) for block, was, age in noted if block.ref_cnt]
        unused = {block.block_id: block for block, _, _ in noted if not block.ref_cnt}
        if unused:
            evict_next(self._pool, list(unused.values()), self._max_empty)
