"""Gaps between tokens while long prompts arrive, on SmolLM2 with one core for each engine."""

import contextlib
from statistics import median

import numpy as np

from benchmarks.load import beside, gaps_between, quietly, send
from benchmarks.measure import Result, Row, pin, start_router
from tests.support.fleet import Fleet, PlainServer
from tests.support.models import SMOL, story

_STREAMS, _STREAM_TOKENS, _LONG_PROMPTS = 4, 160, 4
_LONG_LENGTHS = 512, 1024
_FLAGS = ["--max-model-len", 2048]
# None is vLLM's default.
_CHUNK_SIZES = None, 128, 32
_SHORT_LENGTHS = 4, 8, 16, 32, 64, 128


def _unique(length, number):
    return [1000 + number, *(story(500) * 3)[: length - 1]]


def _measure(server):
    quietly(send(server, [_unique(200, n) for n in (50, 51)], 4, at_once=2))
    return {length: _measure_with(server, length) for length in _LONG_LENGTHS}


def _measure_with(server, length):
    """Returns the texts, and the figures."""
    streams = send(server, [_unique(8, n) for n in range(_STREAMS)], _STREAM_TOKENS, _STREAMS)
    long = send(server, [_unique(length, length + n) for n in range(_LONG_PROMPTS)], 2)
    streams, long = quietly(beside(streams, long, 1.5))
    gaps_ms = np.multiply(gaps_between(streams, long[0].sent_at, long[-1].times()[-1]), 1e3)
    elapsed_s = max(s.times()[-1] for s in streams + long) - streams[0].sent_at
    num_tokens = _STREAMS * _STREAM_TOKENS + _LONG_PROMPTS * (length + 2)
    figures = [
        *np.percentile(gaps_ms, [50, 99]),
        median(s.first_token_s for s in long) * 1e3,
        num_tokens / elapsed_s,
    ]
    return [s.text for s in streams + long], figures


def _threshold_table(fleet):
    """The longest gap that one new prompt makes in a running stream."""
    table = [["Prompt tokens", "Handed off, ms", "Prefilled locally, ms"]]
    for length in _SHORT_LENGTHS:
        table.append([length])
        for number, headers in (100, {"X-KVRelay-Handoff": "always"}), (200, None):
            prompts = [_unique(length, number + length * 100 + n) for n in range(3)]
            stream = send(fleet, [_unique(8, 0)], 25 + length // 3)
            streams, samples = quietly(
                beside(stream, send(fleet, prompts, 2, headers=headers), 0.3)
            )
            longest = (max(gaps_between(streams, s.sent_at, s.times()[-1])) for s in samples)
            table[-1].append(median(longest) * 1e3)
    return table


def _kvrelay(folder):
    with contextlib.closing(Fleet(folder)) as fleet:
        # Between the two loads' lengths, as any usual value is, and above all of _SHORT_LENGTHS.
        for role in "prefill", "decode":
            fleet.add_worker(role, SMOL, ["--min-remote-tokens", 129], _FLAGS)
        fleet.wait_for("prefill", "decode")
        for core, role in enumerate(("prefill", "decode")):
            pin(fleet.processes[role], core)
        with fleet.counting(pulls=2 + 2 * _LONG_PROMPTS, short_prompt=2 * _STREAMS):
            found = _measure(fleet)
        return found, _threshold_table(fleet)


def _plain(folder, chunk_size):
    flags = [
        *_FLAGS,
        *(["--max-num-batched-tokens", chunk_size, "--max-num-seqs", 16] if chunk_size else []),
    ]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(contextlib.closing(PlainServer(SMOL, folder, flags)))
            for _ in range(2)
        ]
        for core, server in enumerate(servers):
            pin(server.wait_until_ready().process, core)
        return _measure(start_router(stack, folder, "--worker-urls", *(s.url for s in servers)))


def run(folder):
    ours, threshold = _kvrelay(folder)
    found = {"kvrelay": ours}
    for size in _CHUNK_SIZES:
        found[f"two engines, chunks of {size or 'the default size'}"] = _plain(folder, size)
    figures = "Median gap, ms", "p99 gap, ms", "Their first token, ms", "Tokens a second"
    rows, table = [], [["Stack", "Long prompts", *figures]]
    for length in _LONG_LENGTHS:
        # Over a long greedy answer, a near tie can go either way in another batch.
        starts = {tuple(text[:60] for text in runs[length][0]) for runs in found.values()}
        assert len(starts) == 1, "the answers differ"
        p99 = {name: runs[length][1][1] for name, runs in found.items()}
        _, default, *tuned = found
        best, what = min(tuned, key=p99.get), f"p99 gap while prompts of {length:,} arrive"
        rows.append(Row(what, p99["kvrelay"], default, p99[default], "ms", at_most=0.1))
        rows.append(Row(what, p99["kvrelay"], best, p99[best], "ms"))
        table += [[name, length, *runs[length][1]] for name, runs in found.items()]
    return Result(rows, {"smoothness": table, "threshold": threshold})
