"""Recognises prompts that start alike from their bytes, since the gateway has no tokenizer."""

import zlib
from collections.abc import Sequence

import msgspec

from kvrelay.serving_api.openai_api import BYTES_PER_TOKEN

_CHUNK_BYTES = 256
CHUNK_TOKENS = _CHUNK_BYTES // BYTES_PER_TOKEN
_MAX_HASHED_BYTES = 1 << 20

Parts = Sequence[bytes | memoryview]


class Prefix(msgspec.Struct, frozen=True):
    """A prompt as routing sees it: hashes of its first chunks, and a guess at its length."""

    hashes: Sequence[int] = ()
    # Never 0, since scorers divide by it.
    num_tokens: int = 1
    size_bytes: int = 0
    # What each later turn has too, or can find among its `hashes`. 0: unknown.
    conversation: int = 0

    @classmethod
    def of(
        cls, parts: Parts, namespace: object, opening: Parts = (), size_bytes: int = 0
    ) -> "Prefix":
        """Hashes a prompt's bytes in chunks. Each hash covers a chunk and all before it.

        Gateways share these hashes, so they must be the same in every process. `opening` is a
        chat's first turn, and `size_bytes` counts the JSON around the parts too.
        """
        start = _start_of(parts)
        seed = zlib.crc32(ascii(namespace).encode())
        chained = seed
        hashes = [
            chained := zlib.crc32(start[end - _CHUNK_BYTES : end], chained)
            for end in range(_CHUNK_BYTES, len(start) + 1, _CHUNK_BYTES)
        ]
        if opening:
            conversation = zlib.crc32(start[: sum(map(len, opening))], seed)
        else:
            conversation = hashes[-1] if hashes else zlib.crc32(start, seed)
        text_bytes = sum(map(len, parts))
        num_tokens = text_bytes // BYTES_PER_TOKEN + 1
        return cls(hashes, num_tokens, size_bytes or text_bytes, conversation if start else 0)


def _start_of(parts: Parts) -> bytearray:
    start = bytearray()
    for part in parts:
        start += part[: _MAX_HASHED_BYTES - len(start)]
    return start


NO_PREFIX = Prefix()
