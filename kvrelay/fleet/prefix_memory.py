"""A guess at what an engine's prefix cache holds, for a process that cannot ask the engine.

A prompt is cut into chunks: blocks of tokens on a worker, and runs of bytes on a gateway, which
has no tokenizer. Each is known by a hash of it and of all before it.
A wrong guess costs only time, because the connector pulls what is really missing.
"""

import bisect
import math
from collections import OrderedDict
from collections.abc import Sequence


class PrefixMemory:
    """The chunks that one engine computed last. Like vLLM, it forgets a prompt's tail first."""

    def __init__(self) -> None:
        # When each was last used. None for one that is to be forgotten first.
        self._chunks: OrderedDict[int, float | None] = OrderedDict()
        # When the latest chunk to be evicted was last used. Anything older is gone.
        self.horizon_s = -math.inf

    def __len__(self) -> int:
        return len(self._chunks)

    def __contains__(self, chunk: int) -> bool:
        return chunk in self._chunks

    def num_known(self, hashes: Sequence[int]) -> int:
        """How many of a prompt's first chunks it remembers."""
        if not hashes or hashes[0] not in self._chunks:
            return 0
        return bisect.bisect(hashes, False, key=lambda chunk: chunk not in self._chunks)

    def remember(self, hashes: Sequence[int], max_chunks: int, now_s: float = 0) -> None:
        """Marks a prompt's chunks as just used, and evicts the oldest beyond `max_chunks`."""
        chunks = self._chunks
        for chunk in reversed(hashes):
            chunks[chunk] = now_s
            chunks.move_to_end(chunk)
        while len(chunks) > max_chunks:
            _, used_s = chunks.popitem(last=False)
            if used_s is not None:
                self.horizon_s = used_s

    def forget_first(self, hashes: Sequence[int]) -> None:
        """Makes these chunks the next to be evicted."""
        for chunk in filter(self._chunks.__contains__, hashes):
            self._chunks[chunk] = None
            self._chunks.move_to_end(chunk, last=False)
