"""The gateway's CPU and memory against vllm-router's, before a stand-in engine."""

import asyncio
import contextlib
import itertools
import json
import resource
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from benchmarks.measure import Result, Row, cpu_seconds, start_router
from benchmarks.stand_in import CHUNK
from harness.fleet import Fleet, Server
from harness.processes import Process, free_port

_ROUNDS, _STREAMS, _CHUNKS, _REQUESTS, _OPEN_STREAMS = 9, 256, 60, 3000, 10_000

_NUMBERS = itertools.count()


def _body(number, max_tokens):
    """A prompt of about 500 tokens, new each time."""
    return {
        "model": "model",
        "prompt": f"{number} " + "word " * 400,
        "stream": True,
        "max_tokens": max_tokens,
    }


async def cost_s(door, num_requests, concurrency, max_tokens):
    numbers = itertools.islice(_NUMBERS, num_requests)

    async def client(session):
        for number in numbers:
            async with session.post(
                f"{door.url}/v1/completions", json=_body(number, max_tokens)
            ) as response:
                assert await response.read() == CHUNK * max_tokens + b"data: [DONE]\n\n"

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        before = cpu_seconds(door.process)
        await asyncio.gather(*(client(session) for _ in range(concurrency)))
        return cpu_seconds(door.process) - before


async def _bytes_for_each_open_stream(door):
    before, writers = door.process.memory_bytes(), []
    for number in range(_OPEN_STREAMS):
        body = json.dumps(_body(number, 0)).encode()
        reader, writer = await asyncio.open_connection("127.0.0.1", door.port)
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
        )
        await reader.readuntil(CHUNK)
        writers.append(writer)
    grown = door.process.memory_bytes() - before
    assert door.workers() and not any(writer.is_closing() for writer in writers)
    for writer in writers:
        writer.close()
    return grown / _OPEN_STREAMS


def _start_fleet(stack, folder, num_workers):
    folder = Path(tempfile.mkdtemp(prefix=f"{num_workers}-workers-", dir=folder))
    fleet, engine = stack.enter_context(contextlib.closing(Fleet(folder))), Server(free_port())
    command = [
        sys.executable,
        "-m",
        "benchmarks.stand_in",
        fleet.registry,
        engine.port,
        num_workers,
    ]
    process = stack.enter_context(contextlib.closing(Process(command, folder / "stand-in.log")))
    process.wait_until(lambda: engine.answers("/health") and fleet.answers("/ready"))
    process.wait_until(lambda: len(fleet.workers()) == num_workers)
    fleet.process = fleet.processes["gateway"]
    return fleet, engine


def _request_us_among(folder, num_workers):
    """It includes what the workers' heartbeats and idle streams cost the gateway meanwhile."""
    with contextlib.ExitStack() as stack:
        fleet, _ = _start_fleet(stack, folder, num_workers)
        uvloop.run(cost_s(fleet, _REQUESTS, 32, 1))  # It opens the streams.
        return uvloop.run(cost_s(fleet, _REQUESTS, 32, 1)) / _REQUESTS * 1e6


def run(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        fleet, engine = _start_fleet(stack, folder, 2)
        # The router tells its workers apart by their URLs.
        roles = "--prefill", engine.url, "--decode", f"http://localhost:{engine.port}"
        doors = {
            "kvrelay": fleet,
            "vllm-router": start_router(stack, folder, "--vllm-pd-disaggregation", *roles),
            "vllm-router, not disaggregating": start_router(
                stack, folder, "--worker-urls", engine.url
            ),
        }
        requests, chunks = defaultdict(list), defaultdict(list)
        for _ in range(_ROUNDS):
            for name, door in doors.items():
                requests[name].append(uvloop.run(cost_s(door, _REQUESTS, 32, 1)) / _REQUESTS)
                long, short = (
                    uvloop.run(cost_s(door, _STREAMS, _STREAMS, n)) for n in (1 + _CHUNKS, 1)
                )
                chunks[name].append((long - short) / _STREAMS / _CHUNKS)
        stream_bytes = uvloop.run(_bytes_for_each_open_stream(fleet))
    request, chunk = (
        {name: [cost * 1e6 for cost in costs] for name, costs in c.items()}
        for c in (requests, chunks)
    )
    # New fleets take turns: a machine's speed drifts, and an idle large fleet would slow the other.
    turns = [_request_us_among(folder, count) for count in (10, 1000) * _ROUNDS]
    few, many = turns[::2], turns[1::2]
    better = min(list(doors)[1:], key=lambda name: median(chunk[name]))
    rows = [
        Row(
            "Gateway CPU for each chunk, 256 streams",
            chunk["kvrelay"],
            "vllm-router",
            chunk[better],
            "µs",
            at_most=0.7,
        ),
        Row(
            "Gateway CPU for each request",
            request["kvrelay"],
            "vllm-router",
            request["vllm-router"],
            "µs",
            at_most=1.2,
        ),
        Row(
            "Gateway CPU for each request, 1,000 workers",
            many,
            "10 workers",
            few,
            "µs",
            at_most=1.5,
        ),
        Row(
            "Gateway memory for each of 10,000 streams",
            stream_bytes / 1024,
            "its budget",
            100,
            "KiB",
            at_most=1,
        ),
    ]
    table = [
        ["CPU, µs", "For each chunk", "For each request"],
        *([n, median(chunk[n]), median(request[n])] for n in doors),
    ]
    return Result(rows, {"front-door": table})
