"""Recognises prompts that start alike from their bytes, since the gateway has no tokenizer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from kvrelay.openai_api import BYTES_PER_TOKEN
from kvrelay.prefix_memory import chunk_hashes

_CHUNK_BYTES = 256
CHUNK_TOKENS = _CHUNK_BYTES // BYTES_PER_TOKEN
_MAX_HASHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Prefix:
    """A prompt as routing sees it: hashes of its first chunks, and a guess at its length."""

    hashes: Sequence[int] = ()
    # Never 0, since scorers divide by it.
    num_tokens: int = 1
    size_bytes: int = 0

    @classmethod
    def of(cls, text: bytes, namespace: Hashable) -> "Prefix":
        hashes = chunk_hashes(text[:_MAX_HASHED_BYTES], _CHUNK_BYTES, namespace)
        return cls(hashes, len(text) // BYTES_PER_TOKEN + 1, len(text))
