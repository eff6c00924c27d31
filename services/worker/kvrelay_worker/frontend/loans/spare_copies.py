"""Decides which of a prompt's two copies is spare, and so is evicted first. No I/O.

A handoff leaves the prompt in two caches. Since either worker can lend it, one copy is enough, and
the fleet then holds more conversations. `engine/prefix_cache.py` does the evicting.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNSPECIFIED, Role

# Most conversations go on within this time. A cache that keeps blocks so long has room to spare.
_AMPLE_S = 300.0


def spare_copy(prefill_keeps_s: float, decode_keeps_s: float) -> Role.ValueType:
    """Whose copy to evict first, if either's, given how long each cache keeps an unused block.

    It is the one that would be evicted sooner anyway, so the two pools fill evenly.
    """
    if min(prefill_keeps_s, decode_keeps_s) >= _AMPLE_S:
        return ROLE_UNSPECIFIED
    return ROLE_PREFILL if prefill_keeps_s <= decode_keeps_s else ROLE_DECODE


class SharedPrefixes:
    """Finds the start that several sequences share, such as a system prompt. It is never spare."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        # By each block's hash, those of up to two blocks that have come after it.
        self._followers: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def remember(self, hashes: Sequence[int]) -> None:
        for block, follower in itertools.pairwise(hashes):
            known = self._followers.pop(block, ())
            is_new = len(known) < 2 and follower not in known
            self._followers[block] = (*known, follower) if is_new else known
        while len(self._followers) > self._max_blocks:
            self._followers.popitem(last=False)

    def num_shared_blocks(self, hashes: Sequence[int]) -> int:
        """The length of the shared start: up to the last block after which sequences branch."""
        for count in range(len(hashes), 0, -1):
            if len(self._followers.get(hashes[count - 1], ())) > 1:
                return count
        return 0
