"""The transports against NIXL, Mooncake, and what the machine can do at all."""

import contextlib
import multiprocessing
import os
import signal
import site
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from benchmarks import movers
from benchmarks.measure import PEERS, Result, Row

_ROUNDS = 7
# A peer's figure is that of its best variant.
_MOVERS = {
    "kvrelay tcp": [(movers.Kvrelay, "tcp")],
    "NIXL over TCP": [(movers.Nixl, True, thread) for thread in (False, True)],
    "Mooncake over TCP": [(movers.Mooncake, batch) for batch in (128, 512)],
    "one socket stream": [(movers.Stream,)],
    "kvrelay local": [(movers.Kvrelay, "local")],
    "NIXL's default": [(movers.Nixl, False, thread) for thread in (False, True)],
    "memcpy": [(movers.Memcpy,)],
}


class _Pair:
    """Its processes are stopped outside their turn, since NIXL's progress thread spins."""

    def __init__(self, stack, piece_bytes, kind, *arguments):
        context, self._pids, self.times = multiprocessing.get_context("spawn"), [], []
        source, self._reader = (
            stack.enter_context(ProcessPoolExecutor(1, context, site.addsitedir, [str(PEERS)]))
            for _ in range(2)
        )
        stack.callback(self._signal, signal.SIGKILL)
        made = [
            pool.submit(movers.make, kind, piece_bytes, pool is source, *arguments)
            for pool in (source, self._reader)
        ]
        self._pids = [future.result(120) for future in made]
        self._reader.submit(
            movers.call, "connect", source.submit(movers.call, "serve").result(60)
        ).result(60)
        self._signal(signal.SIGSTOP)

    def take_turn(self, seed):
        self._signal(signal.SIGCONT)
        self.times.append(self._reader.submit(movers.call, "timed_pull", seed).result(120))
        self._signal(signal.SIGSTOP)

    def speed(self):
        return movers.PULL_BYTES / median(elapsed_s for elapsed_s, _ in self.times[1:]) / 1e9

    def _signal(self, number):
        for pid in self._pids:
            os.kill(pid, number)


def run(folder):
    result, speeds = Result(), {}
    for kib, over_default, over_memcpy in (32, None, None), (256, 1.1, 0.85):
        with contextlib.ExitStack() as stack:
            pairs = {
                name: [_Pair(stack, kib << 10, *v) for v in variants]
                for name, variants in _MOVERS.items()
            }
            for seed in range(1 + _ROUNDS):
                for variants in pairs.values():
                    for pair in variants:
                        pair.take_turn(seed)
        speeds[kib] = speed = {
            name: max(p.speed() for p in variants) for name, variants in pairs.items()
        }
        better = max("NIXL over TCP", "Mooncake over TCP", key=speed.get)
        for name, peer, target in (
            ("tcp", better, None),
            ("tcp", "one socket stream", 0.9),
            ("local", "NIXL's default", over_default),
            ("local", "memcpy", over_memcpy),
        ):
            result.rows.append(
                Row(
                    f"`{name}`, {kib} KiB pieces",
                    speed[f"kvrelay {name}"],
                    peer,
                    speed[peer],
                    "GB/s",
                    at_least=target,
                )
            )
        pull_s, check_s = map(median, zip(*pairs["kvrelay local"][0].times[1:], strict=True))
        result.rows.append(
            Row(
                f"The default check, {kib} KiB pieces",
                check_s * 1e3,
                "the `local` pull",
                pull_s * 1e3,
                "ms",
                at_most=0.05,
            )
        )
    heading = ["GB/s", *(f"{kib} KiB pieces" for kib in speeds)]
    result.tables["transfers"] = [
        heading,
        *([name, *(s[name] for s in speeds.values())] for name in _MOVERS),
    ]
    return result
