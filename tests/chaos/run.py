import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from harness.processes import eventually, eventually_passes
from tests.chaos.faults import describe
from tests.chaos.fleet import ChaosFleet
from tests.chaos.load import CANARY, Load, is_explained_by_rounding, make_cases

SURVIVORS = ("gateway-1", "registry-1", "prefill-1", "decode-1")


@dataclass
class Report:
    answers: Counter
    problems: list
    # The workers' counters, over all their incarnations.
    counters: Counter = field(default_factory=Counter)
    pinned_blocks: int = 0
    # Of the looks at the fleet under load, the share in which some pool had no free block.
    full_share: float = 0
    leaked_words: list = field(default_factory=list)
    # Each survivor's memory in bytes, after every fault.
    memory: dict = field(default_factory=lambda: {name: [] for name in SURVIVORS})


def run(
    folder, model, plain, faults, min_requests, seed=0, num_cases=100, half_flags=(), measured=()
):
    """With `half_flags`, vLLM's flags for half precision, answers may differ by rounding."""
    with ChaosFleet(folder, model, half_flags, measured) as fleet:
        fleet.start_all()
        cases = make_cases(plain.wait_until_ready(), random.Random(seed), num_cases)
        load = Load(fleet.gateways, cases, seed)
        report, seen = Report(load.counts, load.problems), {}
        were_full = []

        def observe(more_requests):
            goal = load.counts.total() + more_requests

            def is_reached():
                workers = fleet.gateways["gateway-1"].workers().values()
                were_full.append(any(not worker["free_blocks"] for worker in workers))
                return load.counts.total() >= goal

            eventually(is_reached, 600, interval_s=0.2)
            for worker in fleet.gateways["gateway-1"].workers().values():
                reasons = worker["fallbacks"] | worker["local_prefills"] | worker["migrations"]
                reasons |= {f"loan {why}": n for why, n in worker["failed_loans"].items()}
                reasons |= {
                    name: worker[name] for name in ("pulls", "borrowed_blocks", "starvations")
                }
                seen[worker["incarnation"]] = Counter(reasons)
            for name, samples in report.memory.items():
                samples.append(fleet.memory_bytes(name))

        with load.running():
            observe(16)
            for number, (fault, name) in enumerate(faults, 1):
                print(
                    f"{time.strftime('%X')} {number:3} {describe(fault, name)} {dict(load.counts)}",
                    flush=True,
                )
                fault(fleet, load, name)
                fleet.wait_until_whole()
                observe(max(8, (min_requests - load.counts.total()) // (len(faults) - number + 1)))
            observe(max(0, min_requests - load.counts.total()))
        for problem in list(report.problems) if half_flags else ():
            if problem[0] == "wrong" and is_explained_by_rounding(plain, *problem[1:]):
                report.problems.remove(problem)
                report.answers.update(wrong=-1, rounded=1)
        gateway = fleet.gateways["gateway-1"]
        with contextlib.suppress(AssertionError):
            eventually_passes(gateway.assert_idle, 30)
        report.pinned_blocks = sum(
            w["total_blocks"] - w["free_blocks"] for w in gateway.workers().values()
        )
        observe(0)
        report.counters = sum(seen.values(), Counter())
        report.full_share = sum(were_full) / len(were_full)
        shown = fleet.all_that_it_shows()
        report.leaked_words = [word for word in (CANARY, *fleet.secrets) if word in shown]
        return report
