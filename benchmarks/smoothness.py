"""Gaps between tokens while long prompts arrive, on SmolLM2 with one core for each engine."""

import contextlib
from statistics import median

import numpy as np

from benchmarks.load import beside, gaps_between, quietly, send
from benchmarks.measure import Result, Row, pin, start_router
from tests.support.fleet import Fleet, PlainServer
from tests.support.models import SMOL, story

_STREAMS, _STREAM_TOKENS, _LONG_PROMPTS, _LONG_TOKENS = 4, 200, 6, 512
_FLAGS = ["--max-model-len", 2048]
# None is vLLM's default.
_CHUNK_SIZES = None, 128, 32
_SHORT_LENGTHS = 4, 8, 16, 32, 64, 128


def _unique(length, number):
    return [1000 + number, *story(length - 1)]


def _measure(server):
    """Returns the texts, and the figures."""
    quietly(send(server, [_unique(200, n) for n in (50, 51)], 4, at_once=2))
    streams = send(server, [_unique(8, n) for n in range(_STREAMS)], _STREAM_TOKENS, _STREAMS)
    long = send(server, [_unique(_LONG_TOKENS, 10 + n) for n in range(_LONG_PROMPTS)], 2)
    streams, long = quietly(beside(streams, long, 1.5))
    gaps_ms = np.multiply(gaps_between(streams, long[0].sent_at, long[-1].times()[-1]), 1e3)
    elapsed_s = max(s.times()[-1] for s in streams + long) - streams[0].sent_at
    num_tokens = _STREAMS * _STREAM_TOKENS + _LONG_PROMPTS * (_LONG_TOKENS + 2)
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
            prompts = [_unique(length, number + length * 10 + n) for n in range(3)]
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
        with fleet.counting(pulls=2 + _LONG_PROMPTS, short_prompt=_STREAMS):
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
    # Over a long greedy answer, a near tie can go either way in another batch.
    assert len({tuple(text[:60] for text in texts) for texts, _ in found.values()}) == 1, (
        "the answers differ"
    )
    p99 = {name: figures[1] for name, (_, figures) in found.items()}
    _, default, *tuned = found
    best, what = min(tuned, key=p99.get), "p99 gap while long prompts arrive"
    rows = [
        Row(what, p99["kvrelay"], default, p99[default], "ms", at_most=0.1),
        Row(what, p99["kvrelay"], best, p99[best], "ms"),
    ]
    heading = [
        "Stack",
        "Median gap, ms",
        "p99 gap, ms",
        "Long prompt's first token, ms",
        "Tokens a second",
    ]
    table = [heading, *([name, *figures] for name, (_, figures) in found.items())]
    return Result(rows, {"smoothness": table, "threshold": threshold})
