"""Prompt tokens computed for a trace, by modelled engines whose caches fill, in virtual time.

kvrelay's side is its real routing, borrower and guesses, called in this process. The other side is
the real vllm-router, which holds each request for as long as its prompt takes.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

import aiohttp
import uvloop
from aiohttp import web

from benchmarks import modelled, traces
from benchmarks.measure import Result, Row, start_router
from benchmarks.stand_in import member
from harness.processes import free_port
from kvrelay.net.addresses import LOOPBACK
from kvrelay.replay.cache import PrefixCache
from kvrelay.replay.engine import Engine
from kvrelay.replay.trace import MOONCAKE_BLOCK_TOKENS, Arrival
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.scheduling.step_time import StepShape
from kvrelay.serving_api.openai_api import BYTES_PER_TOKEN
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, Handoff, Origin
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.frontend.loans.spare_copies import spare_copy
from kvrelay_worker.frontend.peers.prefill_client import Prefilled
from kvrelay_worker.frontend.worker_status import FrontEndStatus

_POOL = 8
_HARDWARE = dataclasses.replace(modelled.LLAMA_70B, cache_tokens=640_000, noise=0)
# A lender answers within two steps.
_LENDER_S = 2 * _HARDWARE.step_s(StepShape(16, 200_000))
_TOKEN_S = modelled.lone_prompt_s(_HARDWARE, _HARDWARE.max_step_tokens) / _HARDWARE.max_step_tokens
_AGENT_BLOCK = 128
# vllm-router's defaults first. It is given its best result.
_ROUTER_SETTINGS = (0.3, 64), (0.3, 4), (0.6, 4), (0.1, 8)


class _Pools(modelled.Peer):
    """Eight engines of each role. All stacks have vLLM's own order, so only routing differs."""

    def __init__(self, block_size):
        hardware = dataclasses.replace(_HARDWARE, block_tokens=block_size)
        planner = modelled.FixedChunks(hardware.max_step_tokens)
        engines = [Engine(planner, hardware, n < _POOL) for n in range(2 * _POOL)]
        super().__init__(engines, itl_s=math.inf)
        self.block_size = block_size

    def hand_off(self, request, last_chunk):
        return request.decoder.hardware.pull_s(last_chunk)

    def measure(self, calls):
        """The share of the prompts' tokens that were computed, and the mean time to the first."""
        requests = self.run(calls)
        computed = sum(request.computed_tokens for request in requests)
        return computed / sum(c.prompt_tokens for c in calls), fmean(r.ttft_s for r in requests)


class _Timer(PullTimer):
    def waited(self, seconds):
        super().waited(_LENDER_S)


class _FrontEnd:
    """The real front end's decisions, before a modelled engine. Its tokens are ids of blocks."""

    def __init__(self, name, engine, replay, policy):
        self.engine, self.member, self._replay = engine, member(name), replay
        size = replay.block_size
        num_blocks = _HARDWARE.cache_tokens // size
        self.member.worker.lends, self.member.worker.layout.block_size = True, size
        self.member.status.total_blocks = self.member.status.free_blocks = num_blocks
        self.member.status.pace.prefill_tokens_per_s = 1 / _TOKEN_S
        self.member.worker.needs_prefill_worker = True
        self.guess = CacheGuess(size, num_blocks, replay.now_s)
        status = FrontEndStatus(self.member.status.role, 0)
        self._timer = status.pull_timer = _Timer(replay.now_s)
        self.borrower = Borrower(self, status, policy, lambda: self.member)

    @contextlib.asynccontextmanager
    async def call(self, peer, fields, timeout_s):
        """In the place of a PrefillClient."""
        lender, blocks = self._replay.by_name[peer.id], fields["media"]
        lent, response = blocks[: lender.engine.cache.num_cached(blocks)], pb.PrefillResponse()
        if (num_tokens := len(lent) * self.guess.block_size) >= fields["loan"].min_tokens:
            response.handoff.CopyFrom(Handoff(num_tokens=num_tokens))
            lender.engine.cache.hold(lent)
            lender.engine.cache.release(lent)
            if fields["loan"].copy_is_spare:
                lender.mark_spare(lent)
        yield Prefilled(response)

    async def borrow(self, request, lenders):
        """Returns how long it took."""
        call, blocks = request.arrival, self.engine.prompt_blocks(request.arrival)

        async def pull(loan):
            request.borrowed_tokens = loan.response.handoff.num_tokens

        # A real request's tokens would say what `media` does here.
        fields = {"token_ids": range(call.prompt_tokens), "cache_salt": "", "adapter": ""}
        guessed = self.guess.cached_tokens(blocks, call.prompt_tokens)
        self.guess.remember(blocks)
        if not await self.borrower.borrow(
            lenders, fields | {"media": blocks}, guessed, Origin(), pull
        ):
            return 0
        pulled = max(0, request.borrowed_tokens - self.engine.cached_tokens(call))
        self._timer.pulled(pulled, _HARDWARE.pull_s(pulled))
        return _LENDER_S + _HARDWARE.pull_s(pulled)

    def mark_spare(self, blocks):
        if self._replay.has_spares:
            num_shared = self.guess.mark_spare(blocks) // self.guess.block_size
            self.engine.cache.evict_first(blocks[num_shared:])


class _Kvrelay(_Pools):
    def __init__(self, block_size, runner, policy, has_spares=True):
        super().__init__(block_size)
        self.has_spares, self._loop = has_spares, runner.get_loop()
        names = (
            f"{'prefill' if e.is_prefill else 'decode'}-{n}" for n, e in enumerate(self.engines)
        )
        self.by_name = {
            name: _FrontEnd(name, engine, self, policy)
            for name, engine in zip(names, self.engines, strict=True)
        }
        self._fronts = {front.engine: front for front in self.by_name.values()}
        self._gateway = Fleet(self.now_s)
        self._gateway.apply(WatchWorkersResponse(members=[f.member for f in self._fronts.values()]))
        # For each request, its count in the gateway's load, and the role whose copy is spare.
        self._loads, self._spares = {}, {}

    def now_s(self):
        return self.clock.now_s

    def route(self, arrival):
        text = _text(arrival, self.block_size, self.block_size * BYTES_PER_TOKEN).encode()
        self._choice = choice = self._gateway.choose("model", Prefix.of([text], "model"))
        return (self.by_name[view.worker.id].engine for view in (choice.prefills[0], choice.decode))

    def borrow(self, request):
        prefill, decode = self._fronts[request.prefiller], self._fronts[request.decoder]
        self._loads[request] = RequestLoad(self._gateway, self._choice)
        call, named = request.arrival, self._choice.lenders
        lenders = [pb.Lender(peer={"id": view.worker.id}, share=share) for view, share in named]
        cached = decode.guess.cached_tokens(prefill.engine.prompt_blocks(call), call.prompt_tokens)
        lenders = decode.borrower.lenders_with_self(lenders, cached / call.prompt_tokens)
        if prefill.borrower.min_tokens() < math.inf:
            self._spares[request] = spare_copy(prefill.guess.keeps_s(), decode.guess.keeps_s())
        return self._loop.run_until_complete(prefill.borrow(request, lenders))

    def prefilled(self, request, last_chunk):
        super().prefilled(request, last_chunk)
        self._loads[request].prefilled(self._fronts[request.prefiller].member.worker.id)
        if request.arrival.answer_tokens <= 1:
            self._loads[request].ended()
        else:
            blocks = request.decoder.prompt_blocks(request.arrival)
            self._fronts[request.decoder].guess.remember(blocks)

    def released(self, engine, request):
        blocks = engine.prompt_blocks(request.arrival)
        if not engine.is_prefill:
            blocks += request.answer_blocks
            self._fronts[engine].guess.remember(blocks)
            self._loads[request].ended()
        if self._spares.get(request) == (ROLE_PREFILL if engine.is_prefill else ROLE_DECODE):
            self._fronts[engine].mark_spare(blocks)


class _Pooled(_Pools):
    """One cache as large as all sixteen, which has every prompt and answer only once."""

    def __init__(self, block_size):
        super().__init__(block_size)
        cache = PrefixCache(2 * _POOL * _HARDWARE.cache_tokens // block_size)
        for engine in self.engines:
            engine.cache = cache


class _Router(_Pools):
    """The real vllm-router picks the prefill engine. No decode engine's cache is read."""

    def __init__(self, block_size, runner, stack, folder, threshold, imbalance):
        super().__init__(block_size)
        self._run = runner.get_loop().run_until_complete
        self._ports = {free_port(): engine for engine in self.pool(is_prefill=True)}
        self._arrived, self._held = asyncio.Queue(), {}
        flags = ["--cache-threshold", threshold, "--balance-abs-threshold", imbalance]
        flags += ["--worker-urls", *(f"http://{LOOPBACK}:{port}" for port in self._ports)]
        self._run(self._start(stack, folder, flags))

    async def _start(self, stack, folder, flags):
        await (server := web.ServerRunner(web.Server(self._answer))).setup()
        stack.callback(lambda: self._run(server.cleanup()))
        for port in self._ports:
            await web.TCPSite(server, LOOPBACK, port).start()
        router = await asyncio.to_thread(start_router, stack, folder, *flags, policy="cache_aware")
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        self._session = aiohttp.ClientSession(router.url, connector=connector, timeout=timeout)
        stack.callback(lambda: self._run(self._session.close()))

    async def _answer(self, request):
        if request.path.endswith("/render"):  # The router has a worker tokenize each prompt.
            token_ids = list((await request.json())["prompt"].encode())
            return web.json_response([{"token_ids": token_ids}])
        if request.method == "POST":
            port = request.transport.get_extra_info("sockname")[1]
            self._arrived.put_nowait((self._ports[port], done := asyncio.Event()))
            await done.wait()
        return web.json_response({})

    def route(self, arrival):
        async def ask():
            body = {"model": "model", "prompt": _text(arrival, self.block_size, 16)}
            async with self._session.post("/v1/completions", json=body) as reply:
                await reply.read()

        async def until_routed():
            asked = asyncio.create_task(ask())
            # Each held request takes two sockets, so a queue that grows can use them all up.
            engine, done = await asyncio.wait_for(self._arrived.get(), 60)
            self._held[id(arrival)] = asked, done
            return engine

        _, decoder = super().route(arrival)
        return self._run(until_routed()), decoder

    def prefilled(self, request, last_chunk):
        super().prefilled(request, last_chunk)
        asked, done = self._held.pop(id(request.arrival))
        done.set()
        self._run(asked)


def _text(call, block_size, block_chars):
    """As long as the prompt, and equal to another's just where their blocks are."""
    text = "".join(f"{hash((block, 0)):016x}"[-16:] * (block_chars // 16) for block in call.blocks)
    return text[: call.prompt_tokens * block_chars // block_size + 1]


def agents(fullness):
    """Agents that add a tool's result to their context at each of 30 turns, a minute apart.

    There are so many that their contexts take `fullness` times the room of the prefill caches.
    """
    draw, calls, ids = random.Random(0), [], itertools.count(100)
    # A context is 4,096 tokens of a shared prompt, and on average 22,000 more.
    for _ in range(round(fullness * _POOL * _HARDWARE.cache_tokens / 22_000)):
        at_s = draw.uniform(0, 1800)
        for _ in range(2):
            system = draw.randrange(3) * 32
            blocks = list(range(system, system + 32))
            for _ in range(30):
                blocks += itertools.islice(ids, draw.randint(2, 16))
                answer = tuple(itertools.islice(ids, draw.randint(1, 4)))
                size, length = len(blocks) * _AGENT_BLOCK + 1, len(answer) * _AGENT_BLOCK
                calls.append(Arrival(at_s, size, length, 0, tuple(blocks), answer))
                blocks, at_s = [*blocks, *answer], at_s + draw.uniform(45, 75)
    return sorted(calls)


def _measure(calls, size, folder):
    """Each stack's share of tokens computed, and its time to the first token."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:

        def router(settings):
            with contextlib.ExitStack() as stack:
                return _Router(size, runner, stack, folder, *settings).measure(calls)

        return (
            _Kvrelay(size, runner, "auto").measure(calls),
            _Kvrelay(size, runner, "auto", has_spares=False).measure(calls),
            _Kvrelay(size, runner, "never").measure(calls),
            min(map(router, _ROUTER_SETTINGS)),
            _Pooled(size).measure(calls),
        )


def run(folder, paths):
    found = traces.read(paths, ".jsonl").items()
    loads = {name: (calls, MOONCAKE_BLOCK_TOKENS, 1) for name, calls in found}
    for fullness in 0.5, 1, 1.5:
        bound = 0.5 if fullness == 1 else 1
        loads[f"agents, {fullness:.0%} full"] = agents(fullness), _AGENT_BLOCK, bound
    names = "kvrelay", "No spare copies", "`--borrow never`", "vllm-router", "One pooled cache"
    rows, table = [], [["% of prompt tokens computed (seconds to the first token)", *names]]
    # Forked processes would all hand out the same free ports.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        longest_first = sorted(loads, key=lambda name: -len(loads[name][0]))
        futures = {name: pool.submit(_measure, *loads[name][:2], folder) for name in longest_first}
        for name, (*_, bound) in loads.items():
            found = futures[name].result()
            table.append([name, *(f"{share * 100:.1f} ({s:.2f})" for share, s in found)])
            ours, theirs = (100 * found[column][0] for column in (0, 3))
            what = f"Prompt tokens computed, {name}"
            rows.append(Row(what, ours, "vllm-router", theirs, "%", at_most=bound))
    return Result(rows, {"borrowing": table})
