"""Guesses what each worker has cached, from the bytes of the prompts that it was given. Pure."""

import bisect
from collections import OrderedDict
from dataclasses import dataclass

from kvrelay.openai_api import BYTES_PER_TOKEN

CHUNK_BYTES = 256
# Only a prompt's first megabyte is followed.
_MAX_CHUNKS = 4096


@dataclass(frozen=True)
class Prefix:
    # For each whole chunk, a hash of it and of all before it.
    hashes: tuple[int, ...] = ()
    # A guess, and never 0.
    num_tokens: int = 1

    @classmethod
    def of(cls, text: bytes, namespace: object) -> "Prefix":
        chained, hashes = hash(namespace), []
        for start in range(
            0, min(len(text) // CHUNK_BYTES, _MAX_CHUNKS) * CHUNK_BYTES, CHUNK_BYTES
        ):
            hashes.append(chained := hash((chained, text[start : start + CHUNK_BYTES])))
        return cls(tuple(hashes), len(text) // BYTES_PER_TOKEN + 1)


class PrefixMemory:
    """One worker's. It forgets a prompt's tail before its head, as the engine does."""

    def __init__(self) -> None:
        self._chunks: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._chunks)

    def cached_tokens(self, prefix: Prefix) -> int:
        num_chunks = bisect.bisect(prefix.hashes, False, key=lambda h: h not in self._chunks)
        return num_chunks * CHUNK_BYTES // BYTES_PER_TOKEN

    def remember(self, prefix: Prefix, max_chunks: int) -> None:
        chunks = self._chunks
        for chunk in reversed(prefix.hashes):
            chunks[chunk] = None
            chunks.move_to_end(chunk)
        while len(chunks) > max_chunks:
            chunks.popitem(last=False)
