"""The gateway's and the registry's memory, while stand-in workers keep joining and dying."""

import contextlib
import sys

import numpy as np
import uvloop

from benchmarks.front_door import cost_s
from benchmarks.measure import Result, Row
from harness.fleet import Fleet
from harness.processes import Process, free_port

_WORKERS, _REQUESTS = 4, 4000
# Memory swings with how many dead workers still hold a lease, so a mean is taken over many rounds.
_PERIOD = 33
_ROUNDS = 4 * _PERIOD
_SERVICES = "gateway", "registry"


def _mib(process):
    return process.memory_bytes() / (1 << 20)


def _workers(fleet, folder, number):
    command = [sys.executable, "-m", "benchmarks.stand_in", fleet.registry, free_port()]
    return Process([*command, _WORKERS, number * _WORKERS], folder / "stand-in.log")


def run(folder):
    sizes = []
    short_lease = {"registry": {"KVRELAY_LEASE_SECONDS": "3"}}
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(contextlib.closing(Fleet(folder, variables_of=short_lease)))
        fleet.process = fleet.processes["gateway"]
        fleet.wait_for()
        coming = _workers(fleet, folder, 0)
        stack.callback(coming.kill)
        for number in range(_ROUNDS):
            serving = coming
            names = {f"{role}-{number * _WORKERS}" for role in ("prefill", "decode")}
            serving.wait_until(lambda names=names: names <= fleet.workers().keys())
            coming = _workers(fleet, folder, number + 1)
            stack.callback(coming.kill)
            uvloop.run(cost_s(fleet, _REQUESTS, 32, 1))
            serving.kill()
            sizes.append([_mib(fleet.processes[name]) for name in _SERVICES])
            print(number + 1, *(f"{mib:.1f}" for mib in sizes[-1]), flush=True)
    # In the first period, the gateway's logs fill and its heap reaches its size.
    _, early, _, late = np.reshape(sizes, (-1, _PERIOD, len(_SERVICES))).mean(axis=1).tolist()
    last, second = (f"rounds {n * _PERIOD + 1} to {(n + 1) * _PERIOD}" for n in (3, 1))
    rows = [
        Row(f"The {name} in {last}", now, f"in {second}", then, "MiB", 1.05)
        for name, now, then in zip(_SERVICES, late, early, strict=True)
    ]
    return Result(rows)
