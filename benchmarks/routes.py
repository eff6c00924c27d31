"""One prefill and one decode worker with default settings, against one plain server."""

import contextlib
import itertools
import time
from dataclasses import replace
from statistics import median

import aiohttp
import numpy as np
import uvloop

from benchmarks import works
from benchmarks.measure import Result, Row, cpu_seconds
from harness import models
from harness.fleet import Fleet, PlainServer
from harness.processes import NO_COMPILING
from kvrelay.fleet.reasons import LocalPrefill

_ROUNDS = 9
_FLAGS = ["--max-model-len", 1024, "--kv-cache-memory-bytes", 256 << 20]
_PLAIN = "one plain server"
# Batches that differ round differently, which now and then changes a random model's token.
_MIN_SAME_SHARE = 0.95
# What a fleet may count. Anything else is a fallback.
_CHOICES = {"pulls", "pulled_blocks", *LocalPrefill}
_numbers = itertools.count()


@contextlib.asynccontextmanager
async def serving(folder, model, flags):
    """Yields a fleet and a plain server, each with its clients."""
    folder.mkdir()
    with (
        contextlib.closing(PlainServer(model, folder, flags, **NO_COMPILING)) as plain,
        contextlib.closing(Fleet(folder, **NO_COMPILING)) as fleet,
    ):
        for role in "prefill", "decode":
            fleet.add_worker(role, model, vllm_flags=flags, always_hands_off=False)
        fleet.wait_for("prefill", "decode")
        plain.wait_until_ready()
        # The servers close a connection that is idle for 5 s.
        connections = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(connector=connections) as session:
            fleet.session = plain.session = session
            yield fleet, plain


def _bodies(work):
    common = {"model": "model", "temperature": 0} if work.path != "/tokenize" else {}
    return [common | work.body(next(_numbers)) for _ in range(work.count)]


async def compare(fleet, plain, work, rounds=_ROUNDS, warm_ups=1):
    """The work's row. The two take turns, on the same new prompts."""
    times_ms, same = [], []
    before = fleet.baseline()
    # The counters are read with gRPC in another event loop, so the channel is closed by then.
    async with works.connect(fleet) as fleet.channel:
        for _ in range(warm_ups + rounds):
            bodies, texts = _bodies(work), []
            for client, server in (work.client, fleet), (works.over_http, plain):
                began_s = time.perf_counter()
                answers = await works.send_all(client, server, work, bodies)
                times_ms.append((time.perf_counter() - began_s) * 1e3 * work.at_once / work.count)
                texts.append([text() for text in answers])
            same += map(str.__eq__, *texts)
    del fleet.channel
    assert np.mean(same) >= _MIN_SAME_SHARE, f"{work.what}: the answers differ"
    counts = fleet.risen_since(before)
    assert counts.keys() <= _CHOICES, f"{work.what}: {counts}"
    what = work.what + " (handed off)" * ("pulls" in counts)
    ours, theirs = times_ms[2 * warm_ups :: 2], times_ms[2 * warm_ups + 1 :: 2]
    at_most = work.at_most and max(work.at_most, round(1 + work.or_more_ms / median(theirs), 2))
    return Row(what, ours, _PLAIN, theirs, "ms", at_most)


async def handoff_cost(fleet, at_once, rounds=_ROUNDS):
    """By process, the CPU time of a request that is handed off, and of one that is not, in ms."""
    in_place = works.Work("", works.completion(31, 4, stream=True), count=64, at_once=at_once)
    handed_off = replace(in_place, headers={"X-KVRelay-Handoff": "always"})
    costs_ms = []
    with fleet.counting(pulls=rounds * in_place.count, short_prompt=rounds * in_place.count):
        for work in [handed_off, in_place] * rounds:
            bodies = _bodies(work)
            before = [cpu_seconds(process) for process in fleet.processes.values()]
            await works.send_all(works.over_http, fleet, work, bodies)
            after = [cpu_seconds(process) for process in fleet.processes.values()]
            costs_ms.append(np.subtract(after, before) * 1e3 / work.count)
    return np.array(costs_ms[::2]), np.array(costs_ms[1::2])


async def _run(folder):
    rows = []
    model = models.save_random_llama(folder / "text-model", layers=3)
    async with serving(folder / "text", model, _FLAGS) as (fleet, plain):
        # A fleet learns its speed from its first prompts.
        await compare(fleet, plain, works.Work("", works.completion(900, 4)))
        rows += [await compare(fleet, plain, work) for work in works.ON_TEXT]
        for at_once in 1, 32:
            ours, theirs = (ms.sum(axis=1).tolist() for ms in await handoff_cost(fleet, at_once))
            what = f"CPU for a request that is handed off, {at_once} at once"
            rows.append(Row(what, ours, "one that is not", theirs, "ms"))
    model = models.save_random_llama_for_long_prompts(folder / "long-model")
    async with serving(folder / "long", model, ["--max-model-len", 1 << 17]) as servers:
        await compare(*servers, works.Work("", works.completion(5000, 4), count=1))
        rows += [await compare(*servers, work, 2, warm_ups=0) for work in works.ON_LONG_TEXT]
    model = models.save_random_idefics(folder / "image-model")
    async with serving(folder / "images", model, [*_FLAGS, "--skip-mm-profiling"]) as servers:
        rows += [await compare(*servers, work) for work in works.ON_IMAGES]
    return Result(rows)


def run(folder):
    return uvloop.run(_run(folder))
