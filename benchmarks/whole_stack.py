"""Capacity on four real engines with padded steps, against plain vLLM and the simulation."""

from benchmarks import live, modelled, traces
from benchmarks.measure import Result
from benchmarks.search import BALANCED, Case
from harness.models import save_random_llama

_ENGINES, _CALLS = 4, 1000
# The request that each begins with, and kvrelay's counts of prefill workers on it. The policy was
# tuned on neither.
_STRETCHES = {"in place": (6500, [0]), "with handoffs": (3000, range(1, _ENGINES))}
# The bytes of one token's KV: a layer of four heads of 32 floats, for keys and for values.
_TOKEN_BYTES = 1024
FLAGS = [
    *("--worker-cls", "benchmarks.padded.Worker", "--max-model-len", 2048),
    *("--hf-overrides", '{"max_position_embeddings": 2048}'),
    *("--kv-cache-memory-bytes", modelled.PADDED.cache_tokens * _TOKEN_BYTES),
]


def run(folder, paths):
    if not (calls := traces.azure_code(paths)):
        return Result()
    model = save_random_llama(folder / "model", layers=1)
    comparison, rows = live.Comparison(live.Engines(folder, model, FLAGS, _ENGINES)), []
    for name, (start, prefill_counts) in _STRETCHES.items():
        case = Case(live.stretch_of(calls, start, _CALLS), BALANCED, modelled.PADDED, _ENGINES)
        rows += comparison.rows(
            f"From request {start:,}, {name}", case, prefill_counts, least_gain=1.8
        )
    runs = [live.HEADING, *comparison.runs]
    return Result([*rows, comparison.forecast_row()], {"whole_stack-runs": runs})
