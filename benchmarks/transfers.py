"""The transports against NIXL, Mooncake, and what the machine can do at all."""

import contextlib
import multiprocessing
import os
import signal
import site
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from benchmarks import movers
from benchmarks.measure import PEERS, Result, Row

# Each round has new processes, and so new memory.
_ROUNDS, _PULLS = 3, 5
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
_ON_LIMITED_LINK = {
    "kvrelay tcp": [(movers.KvrelayOnLimitedLink, "tcp")],
    "one socket stream": [(movers.StreamOnLimitedLink,)],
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


def _speeds(kinds, kib, num_pulls=_PULLS):
    """By name, each round's speed in GB/s. Also each round's times of `local`'s pull and check."""
    speeds, times_ms = defaultdict(list), []
    for _ in range(_ROUNDS):
        with contextlib.ExitStack() as stack:
            pairs = {
                name: [_Pair(stack, kib << 10, *v) for v in variants]
                for name, variants in kinds.items()
            }
            for seed in range(1 + num_pulls):
                for variants in pairs.values():
                    for pair in variants:
                        pair.take_turn(seed)
        for name, variants in pairs.items():
            speeds[name].append(max(pair.speed() for pair in variants))
        for pair in pairs.get("kvrelay local", ()):
            times_ms.append([median(part) * 1e3 for part in zip(*pair.times[1:], strict=True)])
    return speeds, times_ms


def _rows(kib, speeds, times_ms):
    is_large = kib == 256
    for name, peer, least in (
        ("tcp", "Mooncake over TCP", 1.5),
        ("tcp", "NIXL over TCP", None),
        ("tcp", "one socket stream", None),
        ("local", "NIXL's default", 1.1 if is_large else None),
        ("local", "memcpy", 0.85 if is_large else None),
    ):
        what, ours = f"`{name}`, {kib} KiB pieces", speeds[f"kvrelay {name}"]
        yield Row(what, ours, peer, speeds[peer], "GB/s", at_least=least, in_every_round=True)
    pull_ms, check_ms = zip(*times_ms, strict=True)
    yield Row(
        f"The default check, {kib} KiB pieces", check_ms, "the `local` pull", pull_ms, "ms", 0.05
    )


def run(folder):
    found = {kib: _speeds(_MOVERS, kib) for kib in (32, 256)}
    rows = [row for kib, figures in found.items() for row in _rows(kib, *figures)]
    ours, theirs = _speeds(_ON_LIMITED_LINK, 256, num_pulls=1)[0].values()
    what = "`tcp`, on a link that limits each stream"
    rows.append(Row(what, ours, "one socket stream", theirs, "GB/s", at_least=2))
    table = [["GB/s", *(f"{kib} KiB pieces" for kib in found)]]
    table += [[name, *(median(speeds[name]) for speeds, _ in found.values())] for name in _MOVERS]
    return Result(rows, {"transfers": table})
