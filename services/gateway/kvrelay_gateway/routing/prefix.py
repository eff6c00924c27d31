"""Recognises prompts that start alike from their bytes, since the gateway has no tokenizer."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.serving_api.openai_api import BYTES_PER_TOKEN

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
    def of(cls, parts: Sequence[bytes | memoryview], namespace: object) -> "Prefix":
        """Hashes a prompt's bytes in chunks. Each hash covers a chunk and all before it.

        Gateways share these hashes, so they must be the same in every process.
        """
        start = b"".join(part[:_MAX_HASHED_BYTES] for part in parts)[:_MAX_HASHED_BYTES]
        chained = zlib.crc32(ascii(namespace).encode())
        hashes = []
        for end in range(_CHUNK_BYTES, len(start) + 1, _CHUNK_BYTES):
            chained = zlib.crc32(start[end - _CHUNK_BYTES : end], chained)
            hashes.append(chained)
        size_bytes = sum(map(len, parts))
        return cls(hashes, size_bytes // BYTES_PER_TOKEN + 1, size_bytes)


NO_PREFIX = Prefix()
