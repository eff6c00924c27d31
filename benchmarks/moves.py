"""How long streams pause when their decode worker drains, against computing their KV again."""

import asyncio
import contextlib
import itertools
import time

import httpx
import uvloop

from benchmarks.measure import Result, Row, pin
from harness.fleet import Fleet
from harness.models import SMOL, story

_STREAMS, _CONTEXT = 32, 2000
_FLAGS = ["--max-model-len", 4096, "--block-size", 128, "--kv-cache-memory-bytes", 4 << 30]
# Long enough that no stream ends while it is measured.
_ANSWER = 4096 - _CONTEXT


class _Streams:
    def __init__(self, group, http):
        self._times = [[] for _ in range(_STREAMS)]
        self.tasks = [group.create_task(self._read(http, n)) for n in range(_STREAMS)]

    async def advance(self, num_tokens):
        """Waits until every stream has had that many more."""
        goals = [len(times) + num_tokens for times in self._times]
        while any(len(times) < goal for times, goal in zip(self._times, goals, strict=True)):
            await asyncio.sleep(0.05)

    async def longest_gap_s(self, event):
        """From just before the event until every stream has gone on after it."""
        firsts = [len(times) - 1 for times in self._times]
        await event
        await self.advance(3)
        since = (times[first:] for times, first in zip(self._times, firsts, strict=True))
        return max(b - a for times in since for a, b in itertools.pairwise(times))

    async def _read(self, http, number):
        prompt = [1000 + number, *(story(500) * 4)[: _CONTEXT - 1]]
        body = {"prompt": prompt, "max_tokens": _ANSWER, "ignore_eos": True, "stream": True}
        async with http.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith('data: {"id"'):
                    self._times[number].append(time.monotonic())
        raise AssertionError(f"a stream ended early, with {line}")


async def _measure(fleet, model):
    """The streams begin on one worker, move to a second, and are computed again on a third."""

    async def add(name, core):
        fleet.add_worker(name, model, ["--drain-seconds", 600], _FLAGS)
        await asyncio.to_thread(fleet.wait_for, name)
        pin(fleet.processes[name], core)

    async def drain():
        started_s = time.monotonic()
        fleet.processes["decode-1"].popen.terminate()
        while "decode-1" in await asyncio.to_thread(fleet.workers):
            await asyncio.sleep(0.1)
        found["The drain, until the worker has left"] = time.monotonic() - started_s

    found = {}
    await add("decode-1", 0)
    client = httpx.AsyncClient(base_url=fleet.url, timeout=900, trust_env=False)
    async with client as http, asyncio.TaskGroup() as group:
        streams = _Streams(group, http)
        await streams.advance(3)
        await add("decode-2", 1)
        await streams.advance(2)
        found["Longest gap, undisturbed"] = await streams.longest_gap_s(streams.advance(10))
        found["Longest gap, moved"] = await streams.longest_gap_s(drain())
        await add("decode-3", 0)
        taker = fleet.workers()["decode-2"]
        assert (taker["migrations"], taker["fallbacks"]) == ({"moved": _STREAMS}, {}), taker
        killing = asyncio.to_thread(fleet.processes["decode-2"].kill)
        found["Longest gap, computed again"] = await streams.longest_gap_s(killing)
        for task in streams.tasks:
            task.cancel()
    return found


def run(folder, model=SMOL):
    with contextlib.closing(Fleet(folder)) as fleet:
        found = uvloop.run(_measure(fleet, model))
    moved, again = found["Longest gap, moved"], found["Longest gap, computed again"]
    row = Row("Longest gap in a drain", moved, "computing again", again, "s", at_most=0.2)
    return Result([row], {"moves": [["", "Seconds"], *map(list, found.items())]})
