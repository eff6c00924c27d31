"""Capacity on four real engines with padded steps, against plain vLLM and the simulation."""

import asyncio
import contextlib
import dataclasses
import itertools
import random
import time

import aiohttp
import uvloop

from benchmarks import modelled, stacks, traces
from benchmarks.measure import Result, Row
from benchmarks.search import BALANCED, Case
from harness.fleet import Fleet, PlainServer
from harness.models import save_random_llama
from kvrelay.cli.options import DEFAULT_MIN_REMOTE_TOKENS
from kvrelay.fleet.reasons import Fallback
from kvrelay.scheduling.capacity import Outcome
from kvrelay.scheduling.goals import gaps_meet_goal
from kvrelay.scheduling.replay import Arrival

_ENGINES, _CALLS = 4, 1000
# The search starts at the simulated capacity, and moves by this factor at most so many times.
_STRIDE, _MAX_STRIDES = 1.1, 3
# The bytes of one token's KV: a layer of four heads of 32 floats, for keys and for values.
_TOKEN_BYTES = 1024
_FLAGS = [
    *("--worker-cls", "benchmarks.padded.Worker", "--max-model-len", 2048),
    *("--hf-overrides", '{"max_position_embeddings": 2048}'),
    *("--kv-cache-memory-bytes", modelled.PADDED.cache_tokens * _TOKEN_BYTES),
]
_WARM_UP = [Arrival(0.1 * n, (40, 300, 700)[n % 3], 20) for n in range(12 * _ENGINES)]


class _Client:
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
                tasks.append(asyncio.create_task(self._send(session, arrival)))
                running.add(tasks[-1])
            ttfts_s, gaps_met = zip(*await asyncio.gather(*tasks), strict=True)
        return Outcome.of([arrival.at_s for arrival in arrivals], ttfts_s, gaps_met, self._goals)

    async def _send(self, session, arrival):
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


@contextlib.contextmanager
def _plain(folder, model, case, chunk, router):
    with contextlib.ExitStack() as stack:
        flags = [*_FLAGS, *stacks.chunks_of(chunk)]
        servers = [
            stack.enter_context(contextlib.closing(PlainServer(model, folder, flags)))
            for _ in range(_ENGINES)
        ]
        yield [server.wait_until_ready().url for server in servers]


@contextlib.contextmanager
def _kvrelay(folder, model, case, num_prefill):
    goals = ["--ttft-slo-ms", 1000 * case.goals.ttft_s, "--itl-slo-ms", 1000 * case.goals.itl_s]
    own = [*goals, "--min-remote-tokens", DEFAULT_MIN_REMOTE_TOKENS]  # The harness's own is 0.
    flags = [*_FLAGS, *stacks.chunks_of(modelled.PADDED.max_step_tokens)]
    names = [f"{'prefill' if n < num_prefill else 'decode'}-{n}" for n in range(_ENGINES)]
    with contextlib.closing(Fleet(folder)) as fleet:
        for name in names:
            fleet.add_worker(name, model, own, flags)
        fleet.wait_for(*names)
        before = fleet.baseline()
        yield [fleet.url]
        risen = fleet.risen_since(before)
        assert bool(risen.get("pulls")) == bool(num_prefill), risen
        assert not risen.keys() & set(Fallback), risen


def _capacity(name, client, case, simulated, runs):
    """The highest load that passed, or 0. Adds a line to `runs` for each load that it tried."""
    passed = {}
    uvloop.run(client.replay(_WARM_UP))
    per_s = simulated
    while len(set(passed.values())) < 2 and len(passed) <= _MAX_STRIDES:
        outcome = uvloop.run(client.replay(modelled.at_rate(case.calls, per_s)))
        runs.append([name, per_s, 100 * outcome.share_met, outcome.worst_ttft_s])
        print(*runs[-1], flush=True)
        passed[per_s] = outcome.passes(case.goals)
        per_s = per_s * _STRIDE if passed[per_s] else per_s / _STRIDE
    return max((load for load, passes in passed.items() if passes), default=0.0)


def _stretch(calls):
    """The calls from the trace's middle on, made shorter."""
    return [
        dataclasses.replace(
            call,
            prompt_tokens=max(2, call.prompt_tokens // modelled.SHRINK),
            answer_tokens=max(2, call.answer_tokens // modelled.SHRINK),
        )
        for call in calls[len(calls) // 2 :][:_CALLS]
    ]


def run(folder, paths):
    found = [path for name, path in traces.of_kind(paths, ".csv").items() if name.endswith("code")]
    if not found:
        print("It needs Azure's code trace: see --traces.")
        return Result()
    case = Case(_stretch(traces.read_azure(found[0])), BALANCED, modelled.PADDED, _ENGINES)
    model = save_random_llama(folder / "model", layers=1)
    contenders = {
        "kvrelay, in place": (_kvrelay, case.kvrelay([0])),
        "kvrelay, with handoffs": (_kvrelay, case.kvrelay(range(1, _ENGINES))),
        "plain replicas": (_plain, case.plain()),
    }
    runs = [["Stack", "Requests a second", "Met both goals, %", "Worst first token, s"]]
    rows, live = [], {}
    for number, (name, (start, candidates)) in enumerate(contenders.items()):
        best, simulated = case.best(candidates)
        (logs := folder / str(number)).mkdir()
        with start(logs, model, case, **best.keywords) as urls:
            client = _Client(urls, case.goals, best.keywords.get("router"))
            live[name] = _capacity(name, client, case, simulated, runs)
        target = 0.9 if start is _kvrelay else None
        rows.append(Row(name, live[name], "its simulation", simulated, "/s", at_least=target))
    theirs = live.pop("plain replicas")
    rows.append(Row("kvrelay", max(live.values()), "plain replicas", theirs, "/s", at_least=1.8))
    return Result(rows, {"whole_stack-runs": runs})
