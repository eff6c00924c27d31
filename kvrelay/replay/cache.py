"""A modelled prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence


class PrefixCache:
    """Like vLLM's: blocks in use stay, and of the others the oldest goes first, by its tail."""

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._unused: OrderedDict[Hashable, None] = OrderedDict()
        self._users: Counter[Hashable] = Counter()

    def num_cached(self, blocks: Sequence[Hashable]) -> int:
        for count, block in enumerate(blocks):
            if block not in self._unused and block not in self._users:
                return count
        return len(blocks)

    def hold(self, blocks: Sequence[Hashable]) -> None:
        self._users.update(blocks)
        for block in blocks:
            self._unused.pop(block, None)
        while self._unused and len(self._unused) + len(self._users) > self._num_blocks:
            self._unused.popitem(last=False)

    def release(self, blocks: Sequence[Hashable]) -> None:
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                self._users.pop(block)
                self._unused[block] = None

    def evict_first(self, blocks: Sequence[Hashable]) -> None:
        """For a spare copy."""
        for block in blocks:
            if block in self._unused:
                self._unused.move_to_end(block, last=False)
