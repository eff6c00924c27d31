"""Keeps `kvrelay_workers_wanted` up to date, by the same replays as `kvrelay balance`.

They take seconds of CPU, which would stall every stream. So they run in another process, which is
this module, and only while something scrapes the metrics.
"""

import asyncio
import logging
import math
import os
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from kvrelay.fleet.document import worker_document
from kvrelay.fleet.recent_load import DEFAULT_WINDOW_S, RecentLoad
from kvrelay.fleet.role_change import Listed
from kvrelay.replay.sizing import MAX_LIVE_ARRIVALS, Sizing, Split
from kvrelay.replay.speeds import Speeds, paced_workers
from kvrelay.replay.trace import Arrival
from kvrelay.scheduling.goals import Goals
from kvrelay.telemetry.logs import OutageLog
from kvrelay.v1.fleet_pb2 import Member

log = logging.getLogger(__name__)

_MIN_REST_S = 5.0
# It rests at least this many times as long as the replays took.
_REST_FACTOR = 2
_MAX_REPLAY_S = 300
# It stops this long after the last scrape. Prometheus scrapes each minute by default.
_IDLE_S = 90
_NICENESS = 10
_Question = tuple[list[dict[str, Any]], list[Arrival]]


class WorkersWanted:
    """For each model, the smallest fleet on which its recent load would have met the goals."""

    def __init__(
        self, load: RecentLoad, members: Callable[[], list[Member]], is_watching: Callable[[], bool]
    ) -> None:
        self._load = load
        self._members = members
        self._is_watching = is_watching
        self._wanted: dict[str, Split] = {}
        self._scraped_s = -math.inf
        self._watching_since_s = time.monotonic()
        self._outage = OutageLog(log)

    def of(self, model: str, present: Split) -> Split:
        """The latest answer. While there is none, the fleet should stay as it is."""
        self._scraped_s = time.monotonic()
        if not self._is_watching():
            self._watching_since_s = time.monotonic()
        wanted = self._wanted.get(model, present)
        # A gateway that has missed some of the window knows of too little load, never too much.
        has_seen_all = time.monotonic() - self._watching_since_s >= DEFAULT_WINDOW_S
        if not has_seen_all and wanted.total <= present.total:
            wanted = present
        return wanted._replace(decode=max(1, wanted.decode))

    async def keep(self) -> None:
        while True:
            began_s = time.monotonic()
            self._wanted = await self._work_out() if began_s - self._scraped_s < _IDLE_S else {}
            await asyncio.sleep(max(_MIN_REST_S, _REST_FACTOR * (time.monotonic() - began_s)))

    async def _work_out(self) -> dict[str, Split]:
        wanted = {}
        members = self._members()
        for model, workers in paced_workers(list(map(worker_document, members))).items():
            arrivals = self._load.arrivals(model, members, time.monotonic() - DEFAULT_WINDOW_S)
            if not arrivals:
                wanted[model] = Split(int(any(w["needs_prefill_worker"] for w in workers)), 1)
            elif Speeds.of(workers, arrivals):
                try:
                    wanted[model] = await _ask_another_process(workers, arrivals)
                    self._outage.worked("it knows how many workers the load wants")
                except OSError as error:
                    self._outage.failed("cannot work out the workers that are wanted", repr(error))
        return wanted


async def _ask_another_process(workers: Sequence[Listed], arrivals: list[Arrival]) -> Split:
    """Raises OSError."""
    command = sys.executable, "-P", "-m", __name__, str(_NICENESS)
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    try:
        async with asyncio.timeout(_MAX_REPLAY_S):
            answer, error = await process.communicate(msgspec.json.encode((workers, arrivals)))
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise ChildProcessError(process.returncode, error.decode(errors="replace")[-500:])
    return msgspec.json.decode(answer, type=Split)


def _answer(niceness: int) -> None:
    os.nice(niceness)
    workers, arrivals = msgspec.json.decode(sys.stdin.buffer.read(), type=_Question)
    speeds = Speeds.of(workers, arrivals)
    assert speeds
    goals = speeds.goals_for(arrivals, Goals())
    wanted = Sizing(arrivals, speeds, goals, Split.of(workers), MAX_LIVE_ARRIVALS).wanted()
    sys.stdout.buffer.write(msgspec.json.encode(wanted))


if __name__ == "__main__":
    _answer(int(sys.argv[1]))
