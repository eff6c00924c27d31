"""Requests a second that meet limits on the first token and on gaps: SmolLM2 on Azure's traces."""

import contextlib
import functools
import itertools
from statistics import mean, median

import numpy as np

from benchmarks import stacks, traces
from benchmarks.load import cold_prompt, quietly, replay
from benchmarks.measure import Result, Row
from harness.models import SMOL
from kvrelay.fleet.reasons import Fallback

# The traces' prompts and answers are this many times shorter here.
_SHRINK = 8
# Prompt tokens offered a second. Each load is a stretch of the trace, replayed in one window.
_LOADS, _WINDOW_S, _ROUNDS = (150, 300, 450, 600), 25, 3
_CHUNK_SIZES = 16, 32, 48, 64, 2048
_FLAGS = ["--max-model-len", 2048, "--kv-cache-memory-bytes", 1 << 30]
_FIRST_TOKEN_S = 3
# The first is the headline: about five decode steps.
_GAP_LIMITS = {
    "p99 gap of 250 ms": lambda gaps: np.percentile(gaps, 99) <= 0.25,
    "p99 gap of 125 ms": lambda gaps: np.percentile(gaps, 99) <= 0.125,
    "p99 gap of 500 ms": lambda gaps: np.percentile(gaps, 99) <= 0.5,
    "Mean gap of 150 ms": lambda gaps: mean(gaps) <= 0.15,
    "Any gap": lambda gaps: True,
}
_HEADLINE = next(iter(_GAP_LIMITS))
# kvrelay's flags were chosen on early stretches of the traces, which no round replays.
_OWN_FLAGS = ["--min-remote-tokens", 32, "--max-backlog-seconds", 0.7]
_PREFILL_FLAGS = [*_FLAGS, *stacks.chunks_of(128)]
# A prompt that decode computes itself leaves room in each step to admit those that it pulls.
_DECODE_FLAGS = [*_FLAGS, *stacks.chunks_of(40), "--long-prefill-token-threshold", 32]
# It pulls nothing ahead, so small chunks would only slow it.
_NIXL_PREFILL_FLAGS = [*_FLAGS, *stacks.chunks_of(256)]


def _stretch(calls, start, load, numbers):
    """As many calls as offer that load, with their arrivals stretched or squeezed to the window."""
    count = round(load * _WINDOW_S * _SHRINK / mean(call.prompt_tokens for call in calls))
    *chosen, after = calls[start : start + count + 1]
    pace = _WINDOW_S / (after.at_s - chosen[0].at_s)
    return [
        (
            (call.at_s - chosen[0].at_s) * pace,
            cold_prompt(max(2, call.prompt_tokens // _SHRINK), next(numbers)),
            max(2, call.answer_tokens // _SHRINK),
        )
        for call in chosen
    ]


def _rounds(loaded):
    """For each round, the requests by trace and load. Each round has its own part of a trace."""
    numbers = itertools.count(1)
    return [
        {
            (name, load): _stretch(calls, len(calls) * (n + 1) // (_ROUNDS + 1), load, numbers)
            for name, calls in loaded.items()
            for load in _LOADS
        }
        for n in range(_ROUNDS)
    ]


def _serve(servers, requests):
    """The samples by server, trace and load. The servers take turns at each load."""
    return {
        (name, *point): quietly(replay(server, some))
        for point, some in requests.items()
        for name, server in servers.items()
    }


def _ready(server):
    quietly(replay(stacks.one_core_each(server), [(0, cold_prompt(200, -n), 4) for n in range(4)]))
    return server


def _goodput(samples, limit=_HEADLINE):
    in_time = (sample for sample in samples if sample.first_token_s <= _FIRST_TOKEN_S)
    # A short answer may come in one chunk, with no gap.
    return sum(bool(_GAP_LIMITS[limit](sample.gaps_s or [0])) for sample in in_time) / _WINDOW_S


def _peak(found, name, trace, limit=_HEADLINE):
    return max(_goodput(found[name, trace, load], limit) for load in _LOADS)


def _plain_name(chunk_size):
    return f"two engines, chunks of {chunk_size:,}"


def _start_plain(stack, folder, chunk_size):
    return _ready(stacks.start_plain(stack, folder, SMOL, [*_FLAGS, *stacks.chunks_of(chunk_size)]))


def _sweep(folder, requests):
    found = {}
    for size in _CHUNK_SIZES:
        with contextlib.ExitStack() as stack:
            found |= _serve({_plain_name(size): _start_plain(stack, folder, size)}, requests)
    return found


def _compare(folder, trace, chunk_size, rounds):
    """The names of the three stacks, and each round's samples. They take turns on the cores."""
    (folder := folder / trace).mkdir()
    with contextlib.ExitStack() as stack:
        fleet = stacks.start_kvrelay(stack, folder, SMOL, _PREFILL_FLAGS, _DECODE_FLAGS, _OWN_FLAGS)
        peer = stacks.start_nixl(stack, folder, SMOL, _NIXL_PREFILL_FLAGS, _FLAGS)
        servers = {
            "kvrelay": _ready(fleet),
            stacks.NIXL: _ready(peer),
            _plain_name(chunk_size): _start_plain(stack, folder, chunk_size),
        }
        before = fleet.baseline()
        found = [_serve(servers, {p: r[p] for p in r if p[0] == trace}) for r in rounds]
        risen = fleet.risen_since(before)
        assert risen["pulls"] and not risen.keys() & set(Fallback), risen
        stacks.assert_nixl_moved_kv(servers[stacks.NIXL])
    answers = (
        [s.text for one in found for load in _LOADS for s in one[name, trace, load]]
        for name in servers
    )
    agreeing = mean(len(set(texts)) == 1 for texts in zip(*answers, strict=True))
    # A near tie can go either way in another batch.
    assert agreeing > 0.97, f"The stacks gave the same answer to only {agreeing:.1%} of requests."
    return list(servers), found


def _curves(trace, names, found):
    table = [[f"{trace}: requests offered a second", *names]]
    for load in _LOADS:
        goodputs = (median(_goodput(one[name, trace, load]) for one in found) for name in names)
        table.append([len(found[0]["kvrelay", trace, load]) / _WINDOW_S, *goodputs])
    return table


def run(folder, paths):
    loaded = {name: traces.read_azure(path) for name, path in traces.of_kind(paths, ".csv").items()}
    if not loaded:
        print("It needs an Azure trace: see --traces.")
        return Result()
    result, rounds = Result(), _rounds(loaded)
    swept, limits = _sweep(folder, rounds[0]), [["Trace", "Stack", *_GAP_LIMITS]]
    for trace in loaded:
        best = max(_CHUNK_SIZES, key=lambda size: _peak(swept, _plain_name(size), trace))
        names, found = _compare(folder, trace, best, rounds)
        ours, *peaks = ([_peak(one, name, trace) for one in found] for name in names)
        for name, theirs in zip(names[1:], peaks, strict=True):
            target = 1.3 if theirs is max(peaks, key=median) else None
            result.rows.append(Row(f"Goodput, {trace}", ours, name, theirs, "/s", at_least=target))
        result.tables[f"goodput-{trace}"] = _curves(trace, names, found)
        for name in *names[:2], *map(_plain_name, _CHUNK_SIZES):
            peak = functools.partial(_peak, found[0] | swept, name, trace)
            limits.append([trace, name, *map(peak, _GAP_LIMITS)])
    result.tables["goodput-limits"] = limits
    return result
