"""How many tokens a second one front end carries, against what data-parallel engines would give.

Eight engines do not fit a small machine, so this measures what decides it: a front end's CPU time.
"""

import contextlib
import itertools
from statistics import median

import psutil

from benchmarks import load
from benchmarks.measure import Result, Row
from benchmarks.modelled import step_s
from harness.fleet import Fleet
from harness.models import save_random_llama
from harness.processes import eventually
from kvrelay.scheduling.step_time import StepShape
from kvrelay_worker.vllm_frontend import launch

_ROUNDS, _STREAMS, _PROMPT_WORDS, _SHORT_TOKENS, _LONG_TOKENS = 3, 128, 40, 2, 64
# The modelled engines, each with as many streams as the real ones have together.
_ENGINES, _CONTEXT_TOKENS, _ANSWER_TOKENS = 8, 2000, 256
_numbers = itertools.count()


def _cpu_s(pid):
    """Of all its threads, and none of its children, which are the engines."""
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def _cost(fleet, pid, max_tokens):
    """The process's CPU time for each request, and how many chunks each was answered in."""
    prompts = [f"{next(_numbers)}" + " the" * _PROMPT_WORDS for _ in range(_STREAMS)]
    before_s = _cpu_s(pid)
    samples = load.quietly(load.send(fleet, prompts, max_tokens, at_once=_STREAMS))
    spent_s = _cpu_s(pid) - before_s
    return spent_s / _STREAMS, sum(1 + len(sample.gaps_s) for sample in samples) / _STREAMS


def _round(fleet, pid):
    """The CPU time of a streamed token, and that of a request apart from its tokens.

    Tokens are counted by their chunks, since vLLM joins them whenever a front end falls behind.
    """
    short_s, short_chunks = _cost(fleet, pid, _SHORT_TOKENS)
    long_s, long_chunks = _cost(fleet, pid, _LONG_TOKENS)
    token_s = (long_s - short_s) / (long_chunks - short_chunks)
    return token_s, short_s - short_chunks * token_s, _LONG_TOKENS / long_chunks


def _measure(folder, model):
    """Rounds of a front end that two decode engines share."""
    with contextlib.closing(Fleet(folder)) as fleet:
        fleet.add_worker("prefill", model)
        shared = ["--data-parallel-size", 2, "--api-server-count", 1]
        fleet.add_worker("decode", model, vllm_flags=shared)
        fleet.wait_for("prefill", "decode")
        eventually(lambda: "decode-dp1" in fleet.workers())
        (pid,) = {fleet.workers()[name]["pid"] for name in ("decode", "decode-dp1")}
        _cost(fleet, pid, _SHORT_TOKENS)  # Warms it up.
        before = fleet.baseline()
        rounds = [_round(fleet, pid) for _ in range(_ROUNDS)]
        handed_off = fleet.risen_since(before)["pulls"] / (2 * _ROUNDS * _STREAMS)
    return rounds, handed_off


def run(folder):
    model = save_random_llama(folder / "model")
    rounds, handed_off = _measure(folder, model)
    tokens_s, requests_s, tokens_a_chunk = zip(*rounds, strict=True)
    costs = [["A decode front end", "Median", "Least", "Most"]]
    for what, values in {
        "CPU for a streamed chunk, µs": [1e6 * value for value in tokens_s],
        "CPU for a request, ms": [1e3 * value for value in requests_s],
        "Tokens in a chunk": tokens_a_chunk,
    }.items():
        costs.append([what, median(values), min(values), max(values)])
    costs.append(["Requests handed off, %", 100 * handed_off, "", ""])

    carried = [1 / (token_s + request_s / _ANSWER_TOKENS) for token_s, request_s, _ in rounds]
    wanted = _ENGINES * _STREAMS / step_s(StepShape(_STREAMS, _STREAMS * _CONTEXT_TOKENS))
    count = launch.parse_flags(str(model), ["--data-parallel-size", str(_ENGINES)]).api_server_count
    together = [count * rate for rate in carried]
    against = f"{_ENGINES} modelled engines"
    rows = [
        Row("Tokens, one front end", carried, against, wanted, "/s"),
        Row(f"Tokens, times the default {count}", together, against, wanted, "/s", at_least=1),
    ]
    return Result(rows, {"front_ends": costs})
