"""What a front end believes its engine's prefix cache to hold. No I/O."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from kvrelay.fleet.prefix_memory import PrefixMemory
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNSPECIFIED, Role

# Most conversations go on within this time. A cache that keeps blocks so long has room to spare.
_AMPLE_S = 300.0


def spare_copy(prefill_keeps_s: float, decode_keeps_s: float) -> Role.ValueType:
    """After a handoff both have the prompt. Returns whose copy to evict first, if either's.

    It is the one that would be evicted sooner anyway, so the two pools fill evenly.
    """
    if min(prefill_keeps_s, decode_keeps_s) >= _AMPLE_S:
        return ROLE_UNSPECIFIED
    return ROLE_PREFILL if prefill_keeps_s <= decode_keeps_s else ROLE_DECODE


class CacheGuess:
    """A sequence is given as its `hashes`, one for each whole block."""

    def __init__(
        self, block_size: int, max_blocks: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`max_blocks` is 0 if prefix caching is off."""
        self.block_size, self.max_blocks = block_size, max_blocks
        self._memory, self._clock = PrefixMemory(), clock
        # The block that came after each one, or None if several have. It outlasts the cache.
        self._next: OrderedDict[int, int | None] = OrderedDict()

    def hashes(self, token_ids: Sequence[int], namespace: Hashable) -> list[int]:
        """Each covers a block and all before it. Namespaces share none."""
        tokens, size, chained, hashes = tuple(token_ids), self.block_size, hash(namespace), []
        for end in range(size, len(tokens) + 1, size):
            hashes.append(chained := hash((chained, tokens[end - size : end])))
        return hashes

    def cached_tokens(self, hashes: Sequence[int], num_tokens: int) -> int:
        """The engine always computes the last token, so its block is never a hit."""
        usable = hashes[: (num_tokens - 1) // self.block_size]
        return self._memory.num_known(usable) * self.block_size

    def remember(self, hashes: Sequence[int]) -> None:
        self._memory.remember(hashes, self.max_blocks, self._clock())
        for block, follower in itertools.pairwise(hashes):
            self._next[block] = follower if self._next.pop(block, follower) == follower else None
        while len(self._next) > 2 * self.max_blocks:
            self._next.popitem(last=False)

    def keeps_s(self) -> float:
        """How long an unused block stays. Infinite until the cache has been full."""
        return self._clock() - self._memory.horizon_s

    def shared_tokens(self, hashes: Sequence[int]) -> int:
        """How much of the sequence others have begun with too, as with a system prompt."""
        forks = (n for n in range(len(hashes), 0, -1) if self._next.get(hashes[n - 1], 0) is None)
        return next(forks, 0) * self.block_size

    def give_away(self, hashes: Sequence[int]) -> int:
        """Another worker will have the sequence. Returns the token from which this copy is spare.

        The engine evicts that part first. What other sequences share stays where it is.
        """
        num_shared = self.shared_tokens(hashes)
        self._memory.forget_first(hashes[num_shared // self.block_size :])
        return num_shared
