"""`make chaos`. It fails on any wrong answer, failed request, held block or growth in memory."""

import argparse
import contextlib
import random
import shutil
import sys
import tempfile
from pathlib import Path

from harness.fleet import PlainServer
from harness.models import SMOL, save_random_llama
from harness.processes import EngineProcess
from tests.chaos import faults
from tests.chaos.run import SURVIVORS, run
from tests.support.bfloat16 import BFLOAT16

MAX_GROWTH = 0.05

parser = argparse.ArgumentParser(prog="make chaos")
for flag, default in ("--seed", 0), ("--requests", 2000), ("--faults", len(faults.DECK)):
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--real", action="store_true", help="SmolLM2 in bfloat16")
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
print(f"Logs, kept if it fails: {folder}")
model = SMOL if options.real else save_random_llama(folder / "model")
half = BFLOAT16 if options.real else []
with EngineProcess.forking(), contextlib.closing(PlainServer(model, folder, half)) as plain:
    # A process keeps the heap that its largest load took, so growth is measured after one burst.
    dealt = [
        (faults.overload, "clients"),
        *faults.deal(random.Random(options.seed), options.faults),
    ]
    report = run(folder, model, plain, dealt, options.requests, options.seed, 100, half, SURVIVORS)

for problem in report.problems[:10]:
    print(*problem, sep="\n  ")
print("Answers:", {"wrong": 0, "failed": 0} | report.answers)
print("Workers' counters:", dict(sorted(report.counters.items())))
print(f"Samples in which some pool was full: {report.full_share:.0%}")
print("Blocks left pinned or in use:", report.pinned_blocks)
print("Secrets or prompts in logs and pages:", len(report.leaked_words))
grew = False
for name, samples in report.memory.items():
    warm = samples[len(samples) // 3]
    print(f"{name}, MiB after each fault:", *(sample >> 20 for sample in samples))
    print(f"{name}: {warm >> 20} MiB a third of the way in, {samples[-1] >> 20} MiB at the end")
    grew |= samples[-1] > warm * (1 + MAX_GROWTH)
if report.problems or report.pinned_blocks or report.leaked_words or grew or not report.full_share:
    sys.exit("FAILED")
shutil.rmtree(folder)
