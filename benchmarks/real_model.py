"""Capacity of two engines that run SmolLM2, with no padding."""

from benchmarks import live, traces
from benchmarks.measure import Result
from benchmarks.search import BALANCED, Case
from kvrelay.default_model import DEFAULT_MODEL
from kvrelay.replay.speeds import Speeds
from kvrelay.scheduling.goals import Goals

_ENGINES, _START, _CALLS, _MAX_STEP_TOKENS = 2, 2500, 300, 1024
_FLAGS = ["--max-model-len", 2048, "--kv-cache-memory-bytes", 2 << 30]


def _learned_hardware(engines, calls):
    """The goals, and each stack's settings, follow from what a first fleet learns of its speed."""
    with engines.fleet([], 0, _MAX_STEP_TOKENS) as fleet:
        engines.warm_up(live.Client([fleet.url], Goals(), router=None))
        return Speeds.of(fleet.baseline()["workers"], calls).decode.hardware


def run(folder, paths):
    if not (calls := traces.azure_code(paths)):
        return Result()
    calls = live.stretch_of(calls, _START, _CALLS)
    engines = live.Engines(folder, DEFAULT_MODEL, _FLAGS, _ENGINES, are_pinned=True)
    case = Case(calls, BALANCED, _learned_hardware(engines, calls), _ENGINES)
    comparison = live.Comparison(engines)
    name = f"Goals of {case.goals.ttft_s:.1f} s and {1000 * case.goals.itl_s:.0f} ms"
    rows = comparison.rows(name, case, [0], least_gain=1)
    runs = [live.HEADING, *comparison.runs]
    return Result([*rows, comparison.forecast_row()], {"real_model-runs": runs})
