"""Reads the public traces that `--traces` names. Each may be compressed with xz."""

import csv
import datetime
import json
import lzma
from dataclasses import dataclass

# In Mooncake's traces, each id stands for this many tokens.
MOONCAKE_BLOCK = 512


@dataclass(frozen=True)
class Call:
    at_s: float
    prompt_tokens: int
    answer_tokens: int
    # An id for each block of the prompt. Equal ids mean equal tokens up to there.
    blocks: tuple = ()
    # The ids with which the sequence goes on after the prompt's whole blocks, if they are known.
    answer_blocks: tuple = ()


def of_kind(paths, suffix):
    """By name, the paths of that kind among the given files and folders."""
    files = (f for path in paths for f in (sorted(path.iterdir()) if path.is_dir() else [path]))
    return {file.name.partition(".")[0]: file for file in files if suffix in file.suffixes}


def read_mooncake(path):
    return [
        Call(r["timestamp"] / 1000, r["input_length"], r["output_length"], tuple(r["hash_ids"]))
        for r in map(json.loads, filter(str.strip, _lines(path)))
    ]


def read_azure(path):
    rows = list(csv.DictReader(_lines(path)))
    times = [datetime.datetime.fromisoformat(row["TIMESTAMP"]) for row in rows]
    return [
        Call(
            (at - times[0]).total_seconds(), int(row["ContextTokens"]), int(row["GeneratedTokens"])
        )
        for at, row in zip(times, rows, strict=True)
    ]


def _lines(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as file:
        return file.readlines()
