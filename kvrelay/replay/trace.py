"""A load as a list of arrivals, and the two kinds of file that hold one.

Mooncake's has a JSON object on each line. Azure's is a CSV table.
"""

import csv
import datetime
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import msgspec

from kvrelay.errors import SetupError

# Each of Mooncake's `hash_ids` stands for this many tokens.
MOONCAKE_BLOCK_TOKENS = 512
MAX_ARRIVALS = 200_000
_COLUMNS = "timestamp", "contexttokens", "generatedtokens"
# As in 4808, 4808.0 or 4.808E+03, but not 4.000, whose point may mark thousands.
_WHOLE_NUMBER = re.compile(r"\d{1,9}(\.0)?|\d(\.\d+)?[eE]\+?0?[0-8]")
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 31)]


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    answer_tokens: int
    # Those of the prompt that are known to be cached, wherever it goes.
    cached_tokens: int = 0
    # An id for each block of the prompt, if those are known. Equal ids mean equal tokens so far.
    blocks: tuple[int, ...] = ()
    # The same for the blocks that its answer fills.
    answer_blocks: tuple[int, ...] = ()


class _Line(msgspec.Struct, omit_defaults=True):
    # In milliseconds.
    timestamp: float
    input_length: _Count
    output_length: _Count
    cached_length: _Count = 0
    hash_ids: tuple[int, ...] = ()


def read_trace(lines: Iterable[str]) -> list[Arrival]:
    """Reads either kind, into the order of arrival. Raises SetupError, which names the line."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip(" ,;\t\r\n"))
    if not (first := next(numbered, None)):
        return []
    if first[1].lstrip().startswith("{"):
        found = _from_json(itertools.chain([first], numbered))
    else:
        found = _from_csv(first[1], numbered)
    arrivals = list(itertools.islice(found, MAX_ARRIVALS + 1))
    if len(arrivals) > MAX_ARRIVALS:
        raise SetupError(f"it has over {MAX_ARRIVALS:,} requests; keep its busiest stretch")
    return sorted(arrivals, key=lambda arrival: arrival.at_s)


def write_trace(arrivals: Sequence[Arrival]) -> bytes:
    """In Mooncake's format, from time 0, with `cached_length` in place of `hash_ids`."""
    lines = [
        _Line(round(1000 * (at_s - arrivals[0].at_s), 1), prompt, answer, cached)
        for at_s, prompt, answer, cached, *_ in arrivals
    ]
    return msgspec.json.Encoder().encode_lines(lines)


def sped_up(arrivals: Sequence[Arrival], factor: float) -> list[Arrival]:
    """The same bursts, that many times as fast, from time 0."""
    return [one._replace(at_s=(one.at_s - arrivals[0].at_s) / factor) for one in arrivals]


def fitting(arrivals: Iterable[Arrival], max_model_len: int) -> list[Arrival]:
    """Those whose prompts a server with that limit would take, with answers cut at the limit."""
    return [
        one._replace(answer_tokens=min(one.answer_tokens, max_model_len - one.prompt_tokens))
        for one in arrivals
        if 0 < one.prompt_tokens < max_model_len
    ]


def _from_json(numbered: Iterable[tuple[int, str]]) -> Iterator[Arrival]:
    decode = msgspec.json.Decoder(_Line, strict=False).decode
    for number, text in numbered:
        try:
            line = decode(text)
        except ValueError as error:
            raise SetupError(f"line {number}: {error}") from None
        sizes = line.input_length, line.output_length, line.cached_length
        yield Arrival(line.timestamp / 1000, *sizes, line.hash_ids)


def _from_csv(heading: str, numbered: Iterable[tuple[int, str]]) -> Iterator[Arrival]:
    delimiter = max(",;\t", key=heading.count)

    def cells(text: str) -> list[str]:
        row = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in row]

    names = [name.lower() for name in cells(heading)]
    if not set(_COLUMNS) <= set(names):
        raise SetupError(
            "its first line is neither a JSON object, nor a CSV heading with TIMESTAMP,"
            " ContextTokens and GeneratedTokens"
        )
    for number, text in numbered:
        values = cells(text)
        if any(values[len(names) :]):  # As when a number has a comma in it.
            raise SetupError(f"line {number}: it has more cells than the heading")
        row = dict(zip(names, values, strict=False))
        time, prompt, answer = (row.get(name, "") for name in _COLUMNS)
        try:
            yield Arrival(_seconds(time), _count(prompt), _count(answer))
        except ValueError as error:
            raise SetupError(f"line {number}: {error}") from None


def _seconds(text: str) -> float:
    try:
        if ":" not in text and math.isfinite(seconds := float(text)):
            return seconds
        time = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither seconds nor like 2023-11-16 18:17:03.98") from None
    return time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp()


def _count(text: str) -> int:
    if not (_WHOLE_NUMBER.fullmatch(text) and float(text).is_integer()):
        raise ValueError(f"{text!r} is no count of tokens, such as 4808")
    return int(float(text))
