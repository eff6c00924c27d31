"""What a front end believes its engine's prefix cache to hold. No I/O."""

import time
from collections.abc import Callable, Hashable, Sequence

from kvrelay.fleet.prefix_memory import PrefixMemory
from kvrelay_worker.frontend.loans.spare_copies import SharedPrefixes


class CacheGuess:
    """A model of the engine's prefix cache, made from the sequences that it was given.

    A sequence is passed as its `hashes`, one for each whole block.
    """

    def __init__(
        self, block_size: int, max_blocks: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`max_blocks` is 0 if prefix caching is off."""
        self.block_size = block_size
        self.max_blocks = max_blocks
        self._memory = PrefixMemory()
        self._clock = clock
        self._shared = SharedPrefixes(2 * max_blocks)  # It outlasts the cache.

    def hashes(self, token_ids: Sequence[int], namespace: Hashable) -> list[int]:
        """A chained hash for each whole block. Sequences in different namespaces share none."""
        tokens = tuple(token_ids)
        size = self.block_size
        chained = hash(namespace)
        hashes = []
        for end in range(size, len(tokens) + 1, size):
            chained = hash((chained, tokens[end - size : end]))
            hashes.append(chained)
        return hashes

    def cached_tokens(self, hashes: Sequence[int], num_tokens: int) -> int:
        """How many of a prompt's tokens are likely hits. The last token's block never is."""
        usable = hashes[: (num_tokens - 1) // self.block_size]
        return self._memory.num_known(usable) * self.block_size

    def remember(self, hashes: Sequence[int]) -> None:
        self._memory.remember(hashes, self.max_blocks, self._clock())
        self._shared.remember(hashes)

    def keeps_s(self) -> float:
        """How long an unused block stays. Infinite until the cache has been full."""
        return self._clock() - self._memory.horizon_s

    def shared_tokens(self, hashes: Sequence[int]) -> int:
        """How much of the sequence others have begun with too, as with a system prompt."""
        return self._shared.num_shared_blocks(hashes) * self.block_size

    def mark_spare(self, hashes: Sequence[int]) -> int:
        """Notes that a peer will have the sequence too, and returns the first spare token.

        The engine evicts the blocks from there on first. What other sequences share is not spare.
        """
        num_shared = self.shared_tokens(hashes)
        self._memory.forget_first(hashes[num_shared // self.block_size :])
        return num_shared
