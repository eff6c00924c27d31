"""How many workers of each role a model's load needs, from readings of /fleet. No I/O."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.fleet.role_change import Listed

# How much of the time a prefill worker may be busy. The rest is room for bursts.
PREFILL_SHARE = 0.7
# How much of its KV cache a decode worker may fill. The rest is room for answers to grow.
_CACHE_SHARE = 0.9


@dataclass(frozen=True)
class Reading:
    """One model's ready workers at one time."""

    time_s: float
    workers: Sequence[Listed]


@dataclass(frozen=True)
class Demand:
    """The load, and what one worker carries. A rate is 0 if no worker of that role had work."""

    # Prompt tokens a second that were computed or began to wait.
    prompt_rate: float
    # Tokens a second that a prefill worker computed while it was busy.
    prefill_rate: float
    # Those that ran or waited on decode workers, on average.
    sequences: float
    # How many a decode worker can hold, by each thing that limits it.
    limits: dict[str, float]

    @property
    def prefill_workers(self) -> float:
        return self.prompt_rate / self.prefill_rate / PREFILL_SHARE if self.prefill_rate else 0

    @property
    def decode_workers(self) -> float:
        return self.sequences / min(self.limits.values(), default=math.inf)

    def strain(self, num_prefill: int, num_decode: int) -> float:
        """The load on the tighter pool. Above 1, it has too few workers."""
        pools = (self.prefill_workers, num_prefill), (self.decode_workers, num_decode)
        return max(need / have if have else math.inf for need, have in pools)

    def best_split(self, num_workers: int) -> int:
        """How many of at least two workers should prefill."""
        return min(range(1, num_workers), key=lambda n: self.strain(n, num_workers - n))


def measure(readings: Sequence[Reading], max_gap_s: float | None) -> Demand:
    """Works out the load from two or more readings. `max_gap_s` is the target ITL."""
    prefill = Counter[str]()
    decode = Counter[str]()
    for before, after in itertools.pairwise(readings):
        earlier = {(w["incarnation"], w["role"]): w for w in before.workers}
        for worker in after.workers:
            if old := earlier.get((worker["incarnation"], worker["role"])):
                sums = prefill if worker["role"] == "prefill" else decode
                sums.update(_interval(old, worker, after.time_s - before.time_s))
    window_s = readings[-1].time_s - readings[0].time_s
    return Demand(
        max(0, prefill["tokens"] + prefill["queued_tokens"]) / window_s,
        prefill["tokens"] / prefill["busy_s"] if prefill["busy_s"] else 0,
        (decode["running_s"] + decode["waiting_s"]) / window_s,
        _limits(decode, max_gap_s) if decode["running_s"] else {},
    )


def _interval(old: Listed, new: Listed, seconds: float) -> dict[str, float]:
    """What one worker adds to its pool's sums. Those named _s are amounts multiplied by time."""
    work = {name: new["work"][name] - old["work"][name] for name in new["work"]}
    batch = work["sequence_steps"] / work["steps"] if work["steps"] else 0
    return work | {
        "queued_tokens": new["queued_tokens"] - old["queued_tokens"],
        "running_s": batch * work["busy_s"],
        "waiting_s": new["waiting_sequences"] * seconds,
        "cache_s": (1 - new["free_blocks"] / new["total_blocks"]) * seconds,
        "slots_s": new["max_sequences"] * seconds,
        "worker_s": seconds,
    }


def _limits(decode: Counter[str], max_gap_s: float | None) -> dict[str, float]:
    """How many sequences a decode worker can hold, by each thing that limits it."""
    limits = {"--max-num-seqs": decode["slots_s"] / decode["worker_s"]}
    if decode["cache_s"]:
        limits["its KV cache"] = _CACHE_SHARE * decode["running_s"] / decode["cache_s"]
    if max_gap_s:
        # As if the gap grew in step with the batch. That is exact at the goal, and wary below it.
        limits["the gap between tokens"] = max_gap_s * decode["sequence_steps"] / decode["busy_s"]
    return limits
