"""What disaggregation adds to the first tokens, on real vLLM with 128 KiB of KV a token.

Prefill's cache and the plain engine's are warm, and decode's is off, so all the KV moves and
little else is timed.
"""

import contextlib
import time
from collections import defaultdict
from statistics import mean, median

from benchmarks import stacks
from benchmarks.load import beside, cold_prompt, gaps_between, quietly, send
from benchmarks.measure import Result, Row, cpu_seconds
from harness.fleet import PlainServer
from harness.models import save_random_llama_with_large_kv, story
from harness.processes import eventually_passes

_LENGTHS, _ROUNDS, _REPEATS = (129, 1025, 2049, 4097), 5, 3
_TARGET_LENGTH = 2049
_FLAGS = ["--max-model-len", 4224, "--block-size", 128, "--kv-cache-memory-bytes", 1200 << 20]
_NO_CACHE = [*_FLAGS, "--no-enable-prefix-caching"]


def _prompt(length):
    return cold_prompt(length, 0)


def _stages(requests):
    names = [stage["name"] for stage in requests[0]["stages"]]
    times = (median(r["stages"][n]["duration_ms"] for r in requests) for n in range(len(names)))
    return [["Stage", *names], [f"ms, prompt of {_LENGTHS[-1]:,}", *times]]


def _idle_percent(fleet, plain, seconds=6):
    processes = [plain.process, *fleet.engines]
    before = list(map(cpu_seconds, processes))
    time.sleep(seconds)
    alone, *workers = (
        (cpu_seconds(p) - b) / seconds * 100 for p, b in zip(processes, before, strict=True)
    )
    return max(workers) - alone


def _gaps_ms(fleet):
    """Another stream's mean gap during pulls, and before them."""
    streams, pulled = quietly(
        beside(send(fleet, [story(20)], 300), send(fleet, [_prompt(4097)] * 3, 2), 1.5)
    )
    alone = gaps_between(streams, streams[0].times()[5], pulled[0].sent_at)[:-1]
    # The last gap of each holds the new request's own first step.
    during = [gap for sample in pulled for gap in gaps_between(streams, *sample.times())[:-2]]
    return mean(during) * 1e3, mean(alone) * 1e3


def _other_rows(fleet, plain):
    eventually_passes(fleet.assert_idle)
    idle = [_idle_percent(fleet, plain) for _ in range(_ROUNDS)]
    stacks.one_core_each(fleet)  # There, a fair share for the pull doubles a step.
    during, alone = zip(*(_gaps_ms(fleet) for _ in range(3)), strict=True)
    gaps = "Another stream's gaps during a pull, on one core"
    return [
        Row("An idle worker, beyond a plain engine", idle, "one core", 100, "%", at_most=0.005),
        Row(gaps, during, "with no pull", alone, "ms", at_most=2),
    ]


def run(folder):
    model, texts = save_random_llama_with_large_kv(folder / "model"), defaultdict(set)
    # By server and length, each round's median.
    first, fourth = defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(contextlib.closing(PlainServer(model, folder, _FLAGS)))
        fleet = stacks.start_kvrelay(stack, folder, model, _FLAGS, _NO_CACHE)
        peer = stacks.start_nixl(stack, folder, model, _FLAGS, _NO_CACHE)
        servers = {"one engine": plain.wait_until_ready(), "kvrelay": fleet, stacks.NIXL: peer}
        with fleet.counting(pulls=_ROUNDS * len(_LENGTHS) * (1 + _REPEATS)):
            for length in _LENGTHS * _ROUNDS:
                for name, server in servers.items():
                    _, *samples = quietly(send(server, [_prompt(length)] * (1 + _REPEATS), 4))
                    texts[length] |= {sample.text for sample in samples}
                    first[name, length].append(median(s.first_token_s for s in samples) * 1e3)
                    fourth[name, length].append(median(s.whole_s for s in samples) * 1e3)
        assert all(len(found) == 1 for found in texts.values()), "the answers differ"
        stacks.assert_nixl_moved_kv(peer)
        result = Result(tables={"stages": _stages(fleet.document()["requests"][:_REPEATS])})
        others = _other_rows(fleet, plain)
    for token, times, bound in ("first", first, 1.1), ("fourth", fourth, 1.25):
        what = f"{token.capitalize()} token of a warm prompt of {_TARGET_LENGTH:,}"
        for name, at_most in ("one engine", bound), (stacks.NIXL, None):
            ours, theirs = times["kvrelay", _TARGET_LENGTH], times[name, _TARGET_LENGTH]
            result.rows.append(Row(what, ours, name, theirs, "ms", at_most))
        result.tables[f"{token}-token"] = [
            [f"Prompt tokens; ms to the {token} token", *servers],
            *([n, *(median(times[name, n]) for name in servers)] for n in _LENGTHS),
        ]
    result.rows += others
    return result
