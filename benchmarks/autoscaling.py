"""A step in load on real engines with padded steps, with a script in the autoscaler's place."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import deque
from statistics import mean

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import live, modelled, stacks, traces, whole_stack
from benchmarks.measure import Result, Row
from benchmarks.search import BALANCED, Case
from harness.fleet import Fleet
from harness.models import save_random_llama
from harness.processes import MAX_ENGINES, EngineProcess
from kvrelay.replay.outcome import MIN_SHARE_MET

# Kubernetes' period, the chart's window for scaling down, and a pod's time to its engine's start.
_SYNC_S, _STABLE_S, _START_S = 15, 300, 30
_MINUTES, _STEP_MINUTE, _SETTLED_MINUTE = 11, 1, 5
# The load after the step is this share of what this many engines carry, and before it a quarter.
_ENGINES, _SHARE = 4, 0.9
_ROLES = "prefill", "decode"


class Pool:
    """Sized as a HorizontalPodAutoscaler would: up at once, and down to its window's highest."""

    def __init__(self, role, start):
        self._role, self._start = role, start
        self._numbers = itertools.count(1)
        self._advice = deque(maxlen=_STABLE_S // _SYNC_S)
        self._pods = [self._pod(0)]
        self.sizes = [1]

    def follow(self, wanted, room):
        size = self.sizes[-1]
        self._advice.append(max(1, wanted))
        size = min(max(self._advice[-1], min(size, max(self._advice))), size + room)
        self._pods += [self._pod(_START_S) for _ in range(size - len(self._pods))]
        while len(self._pods) > size:
            pod = self._pods.pop()
            if not pod.cancel():
                pod.result().popen.terminate()
        self.sizes.append(size)

    @property
    def reversals(self):
        """How often it shrank after it grew, or the other way."""
        changes = [
            after > before for before, after in itertools.pairwise(self.sizes) if after != before
        ]
        return sum(one != other for one, other in itertools.pairwise(changes))

    def _pod(self, delay_s):
        async def start():
            await asyncio.sleep(delay_s)
            return self._start(f"{self._role}-{next(self._numbers)}")

        return asyncio.create_task(start())


async def _wanted(session, url):
    async with session.get(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    (family,) = (one for one in families if one.name == "kvrelay_workers_wanted")
    return {sample.labels["role"]: int(sample.value) for sample in family.samples}


def _arrivals(calls, per_s):
    """The calls' sizes, at random times."""
    draw, at_s = random.Random(0), 0
    for call in calls:
        at_s += draw.expovariate(per_s if at_s >= 60 * _STEP_MINUTE else per_s / 4)
        if at_s >= 60 * _MINUTES:
            return
        yield call._replace(at_s=at_s)


async def _serve(fleet, start, arrivals, goals):
    """Returns the pools, each minute's highest advice, and whether each request met the goals."""
    pools = {role: Pool(role, start) for role in _ROLES}
    await asyncio.sleep(0.1)
    fleet.wait_for(*(f"{role}-1" for role in _ROLES))
    client, advice = live.Client([fleet.url], goals, None), []
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector) as session:

        async def ask(arrival):
            await asyncio.sleep(arrival.at_s)
            ttft_s, met_gaps = await client.send(session, arrival)
            return ttft_s <= goals.ttft_s and met_gaps

        answers, zero_s = asyncio.gather(*map(ask, arrivals)), time.monotonic()
        for at_s in range(_SYNC_S, 60 * _MINUTES + 1, _SYNC_S):
            await asyncio.sleep(zero_s + at_s - time.monotonic())
            advice.append(await _wanted(session, fleet.url))
            for role, pool in pools.items():
                pool.follow(
                    advice[-1][role], MAX_ENGINES - sum(p.sizes[-1] for p in pools.values())
                )
            print(at_s, advice[-1], [pool.sizes[-1] for pool in pools.values()], flush=True)
        return pools, advice, await answers


def run(folder, paths):
    if not (calls := traces.azure_code(paths)):
        return Result()
    calls = live.stretch_of(calls, 0, len(calls))
    case = Case(list(_arrivals(calls, 5))[-1000:], BALANCED, modelled.PADDED, _ENGINES)
    _, capacity = case.best(case.kvrelay(range(1, _ENGINES)))
    arrivals = list(_arrivals(calls, _SHARE * capacity))
    model = save_random_llama(folder / "model", layers=1)
    own = ["--ttft-slo-ms", 1000 * case.goals.ttft_s, "--itl-slo-ms", 1000 * case.goals.itl_s]
    flags = [*whole_stack.FLAGS, *stacks.chunks_of(modelled.PADDED.max_step_tokens)]
    # Forked, a new engine takes little of the two cores from those that serve.
    with EngineProcess.forking(), contextlib.closing(Fleet(folder)) as fleet:

        def start(name):
            return fleet.add_worker(name, model, own, flags, always_hands_off=False)

        pools, advice, met = uvloop.run(_serve(fleet, start, arrivals, case.goals))

    def met_in(first, end):
        return [ok for one, ok in zip(arrivals, met, strict=True) if first <= one.at_s / 60 < end]

    table = [["Minute", "Requests", "Met both, %", "Wanted, prefill + decode", "Pods"]]
    for minute in range(_MINUTES):
        syncs, some = (minute + 1) * 60 // _SYNC_S, met_in(minute, minute + 1)
        wanted = " + ".join(str(advice[syncs - 1][role]) for role in _ROLES)
        pods = " + ".join(str(pool.sizes[syncs]) for pool in pools.values())
        table.append([minute + 1, len(some), 100.0 * mean(some), wanted, pods])
    settled = 100.0 * mean(met_in(_SETTLED_MINUTE, _MINUTES))
    reversals = max(pool.reversals for pool in pools.values())
    rows = [
        Row(
            "Met both goals, once settled", settled, "the aim", 100 * MIN_SHARE_MET, "%", at_least=1
        ),
        Row("A pool's changes of direction", reversals, "one overshoot", 1, "", at_most=1),
    ]
    return Result(rows, {"autoscaling-minutes": table})
