"""A prompt's arrival and sizes, and the form in which heartbeats carry them."""

import itertools
import struct
from collections.abc import Iterator

import msgspec

_RECORD = struct.Struct("<d4I")


class PromptSizes(msgspec.Struct, gc=False):
    # When it reached its gateway, by the worker's clock.
    arrived_unix_s: float
    prompt_tokens: int
    # For each choice. While it runs, this is the limit.
    answer_tokens: int
    num_choices: int = 1
    # Those that a prefix cache held. Known once it has ended.
    cached_tokens: int = 0

    def pack(self) -> bytes:
        return _RECORD.pack(*msgspec.structs.astuple(self))


def unpack_sizes(records: bytes, latest: int | None = None) -> Iterator[PromptSizes]:
    """Reads joined records: all of them, or at most the `latest` so many."""
    if latest:
        records = records[-latest * _RECORD.size :]
    return itertools.starmap(PromptSizes, _RECORD.iter_unpack(records))
