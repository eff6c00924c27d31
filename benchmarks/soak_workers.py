"""Real workers' memory, process by process, under handoffs, loans and moves."""

import asyncio
import contextlib
import itertools
import json
import random
import time
from collections import Counter
from dataclasses import dataclass
from statistics import linear_regression

import aiohttp
import uvloop

from benchmarks.measure import Result, Row
from harness.fleet import Fleet
from harness.models import save_random_llama
from harness.processes import NO_COMPILING, eventually_passes
from kvrelay.cli.role import change_role
from kvrelay.cli.source import FleetSource

_ROUNDS, _ROUND_S, _CLIENTS = 18, 10, 24
# By the end of this round, the KV caches and the bounded histories should be full.
_EARLIER_ROUND = 6
_DECODERS = "decode-1", "decode-2"
_WORKERS = "prefill", *_DECODERS
_ROLE_S = 0.5
# A first answer must fill a block for there to be a loan. The long ones live to be moved.
_ANSWER_TOKENS = 4, 4, 4, 36, 36, 100
_TOKEN_IDS = range(3, 2048)
# On a CPU, oneDNN would keep a kernel of 0.6 MiB for each size of step, until it had 1,024.
_VARIABLES = NO_COMPILING | {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0"}


@dataclass(frozen=True)
class _Sample:
    """All since the start, as of the end of a round."""

    counts: Counter
    rss_bytes: dict[str, int]


class _Load:
    def __init__(self, fleet):
        self.num_requests = 0
        self._url = fleet.url
        self._source = FleetSource(fleet.url, 0, None, None, None, None)
        self._random = random.Random(0)
        self._decoders = itertools.cycle(_DECODERS)

    async def run_for(self, seconds):
        end_s = time.monotonic() + seconds
        async with aiohttp.ClientSession(self._url) as http, asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(self._change_roles, end_s))
            for _ in range(_CLIENTS):
                group.create_task(self._converse(http, end_s))

    def _change_roles(self, end_s):
        while time.monotonic() < end_s:
            name = next(self._decoders)
            for role in "prefill", "decode":
                time.sleep(_ROLE_S)
                change_role(self._source, name, role)

    async def _converse(self, http, end_s):
        while time.monotonic() < end_s:
            prompt = self._random.choices(_TOKEN_IDS, k=100)
            answer = await self._ask(http, prompt, self._random.choice(_ANSWER_TOKENS))
            await self._ask(http, prompt + answer + self._random.choices(_TOKEN_IDS, k=40), 4)

    async def _ask(self, http, prompt, max_tokens):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": self._random.random() < 0.5, "return_token_ids": True}
        async with http.post("/v1/completions", json=body) as response:
            text = await response.text()
        assert response.status == 200, text
        lines = (line.removeprefix("data: ") for line in text.split("\n"))
        chunks = [json.loads(line) for line in lines if line.startswith("{")]
        answer = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert len(answer) == max_tokens, text
        self.num_requests += 1
        return answer


def _counts(fleet):
    counts = Counter()
    for worker in fleet.workers().values():
        counts["Pulls"] += worker["pulls"]
        counts["Blocks borrowed"] += worker["borrowed_blocks"]
        counts["Moves"] += worker["migrations"].get("moved", 0)
        counts["Fallbacks"] += sum(worker["fallbacks"].values())
        counts["Failed loans"] += sum(worker["failed_loans"].values())
    return counts


def _rss_bytes(fleet):
    """A single rank runs in its engine's process."""
    sizes = {}
    for name in _WORKERS:
        front_end, *children = fleet.processes[name].family()
        (engine,) = (child for child in children if "EngineCore" in " ".join(child.cmdline()))
        sizes[f"`{name}`'s front end"] = front_end.memory_info().rss
        sizes[f"`{name}`'s engine"] = engine.memory_info().rss
    return sizes


def _soak(fleet):
    load, samples = _Load(fleet), []
    for number in range(1, 1 + _ROUNDS):
        uvloop.run(load.run_for(_ROUND_S))
        # Longer than the lease of a move that is given up, and shorter than any other pin's.
        eventually_passes(fleet.assert_idle, timeout_s=10)
        counts = Counter(Requests=load.num_requests)
        counts.update(_counts(fleet))
        samples.append(_Sample(counts, _rss_bytes(fleet)))
        sizes = (f"{size / (1 << 20):.1f}" for size in samples[-1].rss_bytes.values())
        print(number, *counts.values(), *sizes, flush=True)
    return samples


def _growth(samples, name):
    """Bytes for each of the fleet's requests, by least squares."""
    requests = [sample.counts["Requests"] for sample in samples]
    return round(linear_regression(requests, [s.rss_bytes[name] for s in samples]).slope)


def _result(samples):
    earlier, last = samples[0], samples[-1]
    risen = last.counts - earlier.counts
    assert {"Pulls", "Blocks borrowed", "Moves"} <= risen.keys(), risen
    assert risen["Pulls"] > risen["Moves"], risen  # A move is a pull too.
    rows, growth = [], [["Bytes a request", "From the earlier round on", "In the last third"]]
    for name, size in last.rss_bytes.items():
        now, then = size / (1 << 20), earlier.rss_bytes[name] / (1 << 20)
        what = f"{name} after {_ROUNDS} rounds"
        rows.append(Row(what, now, f"after {_EARLIER_ROUND}", then, "MiB", 1.05))
        growth.append([name, _growth(samples, name), _growth(samples[-1 - _ROUNDS // 3 :], name)])
    counts = [list(last.counts), list(last.counts.values())]
    return Result(rows, {"soak_workers-growth": growth, "soak_workers-counts": counts})


def run(folder):
    model = save_random_llama(folder / "model", 3)
    with contextlib.closing(Fleet(folder)) as fleet:
        for name in _WORKERS:
            fleet.add_worker(name, model, ["--borrow", "always"], **_VARIABLES)
        fleet.wait_for(*_WORKERS)
        samples = _soak(fleet)
    return _result(samples[_EARLIER_ROUND - 1 :])
