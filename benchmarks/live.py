"""Searches for the capacity of real engines, as kvrelay's workers and as plain replicas."""

import asyncio
import contextlib
import itertools
import json
import random
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import uvloop

from benchmarks import modelled, stacks
from benchmarks.measure import Row, pin
from harness.fleet import Fleet, PlainServer
from harness.processes import run_kvrelay
from kvrelay.fleet.reasons import Fallback
from kvrelay.replay.outcome import Outcome
from kvrelay.replay.trace import Arrival, write_trace
from kvrelay.scheduling.goals import gaps_meet_goal

# The search starts just within a tenth of the simulated capacity, and moves by this factor.
_STRIDE, _MAX_LOADS = 1.1, 4
_MAX_FORECAST_ERROR = 5
_PLAIN = "plain replicas"
HEADING = ["Stack", "Requests a second", "Met both, %", "Forecast, %", "Worst first token, s"]


class Client:
    """Of several servers, it asks the least loaded, as the simulated router does."""

    def __init__(self, urls, goals, router):
        self._goals, self._by_tokens = goals, router == "tokens"
        self._queued, self._running = dict.fromkeys(urls, 0), dict.fromkeys(urls, 0)

    async def replay(self, arrivals):
        """Time in which no request runs is skipped."""
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(connector=connector) as session:
            tasks, running, zero_s = [], set(), 0
            for arrival in arrivals:
                if running and (wait_s := zero_s + arrival.at_s - time.monotonic()) > 0:
                    _, running = await asyncio.wait(running, timeout=wait_s)
                if not running:
                    zero_s = time.monotonic() - arrival.at_s
                tasks.append(asyncio.create_task(self.send(session, arrival)))
                running.add(tasks[-1])
            ttfts_s, gaps_met = zip(*await asyncio.gather(*tasks), strict=True)
        return Outcome.of([arrival.at_s for arrival in arrivals], ttfts_s, gaps_met, self._goals)

    async def send(self, session, arrival):
        """Returns the time to its first token, and whether it met the gap goal."""
        url = min(self._queued, key=lambda u: (self._queued[u] * self._by_tokens, self._running[u]))
        prompt = random.choices(range(100, 2000), k=arrival.prompt_tokens)
        body = {"prompt": prompt, "max_tokens": arrival.answer_tokens, "ignore_eos": True}
        body |= {"stream": True, "temperature": 0}
        self._queued[url] += len(prompt)
        self._running[url] += 1
        times_s = [time.monotonic()]
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    assert b'"choices"' in line, line
                    self._queued[url] -= len(prompt) if len(times_s) == 1 else 0
                    times_s.append(time.monotonic())
        self._running[url] -= 1
        ttft_s, *gaps_s = (after - before for before, after in itertools.pairwise(times_s))
        return ttft_s, gaps_meet_goal(len(gaps_s), sum(gap > self._goals.itl_s for gap in gaps_s))


@dataclass
class Engines:
    """Starts either stack on one model. Each gives the URLs to ask."""

    folder: Path
    model: str
    flags: list
    count: int
    # They keep their cores busy, so each gets its own.
    are_pinned: bool = False

    @contextlib.contextmanager
    def plain(self, case, chunk, router):
        flags = [*self.flags, *stacks.chunks_of(chunk)]
        with contextlib.ExitStack() as stack:
            servers = [
                stack.enter_context(contextlib.closing(PlainServer(self.model, self.folder, flags)))
                for _ in range(self.count)
            ]
            urls = [server.wait_until_ready().url for server in servers]
            self._pin(server.process for server in servers)
            yield urls

    @contextlib.contextmanager
    def kvrelay(self, case, num_prefill):
        goals = case.goals
        own = ["--ttft-slo-ms", 1000 * goals.ttft_s, "--itl-slo-ms", 1000 * goals.itl_s]
        with self.fleet(own, num_prefill, case.hardware.max_step_tokens) as fleet:
            before = fleet.baseline()
            yield [fleet.url]
            risen = fleet.risen_since(before)
            assert bool(risen.get("pulls")) == bool(num_prefill), risen
            assert not risen.keys() & set(Fallback), risen

    @contextlib.contextmanager
    def fleet(self, own, num_prefill, max_step_tokens):
        flags = [*self.flags, *stacks.chunks_of(max_step_tokens)]
        names = [f"{'prefill' if n < num_prefill else 'decode'}-{n}" for n in range(self.count)]
        with contextlib.closing(Fleet(Path(tempfile.mkdtemp(dir=self.folder)))) as fleet:
            workers = [
                fleet.add_worker(name, self.model, own, flags, always_hands_off=False)
                for name in names
            ]
            fleet.wait_for(*names)
            self._pin(workers)
            yield fleet

    def warm_up(self, client):
        calls = [Arrival(0.1 * n, (40, 300, 700)[n % 3], 20) for n in range(12 * self.count)]
        uvloop.run(client.replay(calls))

    def _pin(self, processes):
        for core, process in enumerate(processes if self.are_pinned else ()):
            pin(process, core)


@dataclass
class Comparison:
    engines: Engines
    # A line for each load that was tried, under HEADING.
    runs: list = field(default_factory=list)

    def rows(self, what, case, prefill_counts, least_gain):
        """Runs each stack at the settings that are best in simulation."""
        engines = self.engines
        ours, simulated = self._capacity(what, case, engines.kvrelay, case.kvrelay(prefill_counts))
        theirs, _ = self._capacity(_PLAIN, case, engines.plain, case.plain())
        return [
            Row(what, ours, "its simulation", simulated, "/s", at_least=0.9),
            Row(what, ours, _PLAIN, theirs, "/s", at_least=least_gain),
        ]

    def forecast_row(self):
        error = max(abs(met - forecast) for _, _, met, forecast, _ in self.runs if forecast != "")
        what = "Largest error of `balance`'s forecast"
        return Row(what, error, "its limit", _MAX_FORECAST_ERROR, "points", at_most=1)

    def _capacity(self, what, case, start, candidates):
        """The highest load that passed, or 0, and the same in simulation."""
        best, simulated = case.best(candidates)
        passed, per_s, router = {}, simulated / _STRIDE, best.keywords.get("router")
        with start(case, **best.keywords) as urls:
            client = Client(urls, case.goals, router)
            self.engines.warm_up(client)
            while len(set(passed.values())) < 2 and len(passed) < _MAX_LOADS:
                calls = modelled.at_rate(case.calls, per_s)
                forecast = "" if router else self._forecast(urls[0], calls)
                outcome = uvloop.run(client.replay(calls))
                line = [what, per_s, 100 * outcome.share_met, forecast, outcome.worst_ttft_s]
                print(*line, flush=True)
                self.runs.append(line)
                passed[per_s] = outcome.passes(case.goals)
                per_s = per_s * _STRIDE if passed[per_s] else per_s / _STRIDE
        return max((load for load, passes in passed.items() if passes), default=0.0), simulated

    def _forecast(self, url, calls):
        (trace := self.engines.folder / "trace.jsonl").write_bytes(write_trace(calls))
        result = run_kvrelay("balance", "--gateway", url, "--trace", trace, "--json")
        (answer,) = json.loads(result.stdout)
        return 100 * answer["now"]["share_met"]


def stretch_of(calls, start, count):
    """Those calls, made shorter."""
    return [
        call._replace(
            prompt_tokens=max(2, call.prompt_tokens // modelled.SHRINK),
            answer_tokens=max(2, call.answer_tokens // modelled.SHRINK),
        )
        for call in calls[start : start + count]
    ]
