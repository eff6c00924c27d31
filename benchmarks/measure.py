"""What the parts share: rows of results, the peers' environment, and reading a process's cost."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from harness.fleet import Server
from harness.processes import Process, for_each, free_port

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".venv/peers"
PEERS_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(PEERS), *sys.path[:1], os.environ.get("PYTHONPATH", "")])
}


@dataclass
class Row:
    """Each side is one figure, or a list with one for each round."""

    what: str
    ours: float | list[float]
    against: str
    theirs: float | list[float]
    unit: str
    # Bounds on ours / theirs. A row with neither only informs.
    at_most: float | None = None
    at_least: float | None = None
    # The bound is on each round's ratio, and not on their median.
    in_every_round: bool = False

    @property
    def ratios(self):
        return np.atleast_1d(np.divide(self.ours, self.theirs)).tolist()

    @property
    def is_met(self):
        judged = self.ratios if self.in_every_round else [median(self.ratios)]
        return max(judged) <= self.at_most if self.at_most else min(judged) >= (self.at_least or 0)


@dataclass
class Result:
    rows: list[Row] = field(default_factory=list)
    # By name, each a list of rows with its heading first. Plots are drawn from these too.
    tables: dict[str, list[list]] = field(default_factory=dict)


def cpu_seconds(*processes):
    """By the kernel's clock for each process, which is finer than its ticks."""
    pids = [member.pid for process in processes for member in process.family()]
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def pin(process, core):
    for threads in for_each(process.family(), psutil.Process.threads):
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {sorted(os.sched_getaffinity(0))[core]})


def start_router(stack, folder, *arguments, policy="round_robin"):
    router = Server(free_port())
    command = [sys.executable, PEERS / "bin/vllm-router", *arguments, "--log-level", "error"]
    command += ["--host", "127.0.0.1", "--port", router.port, "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", free_port(), "--policy", policy]
    process = Process(command, folder / "router.log", **PEERS_ENVIRONMENT)
    router.process = stack.enter_context(contextlib.closing(process))
    process.wait_until(lambda: router.answers("/health"))
    return router
