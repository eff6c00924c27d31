"""Prompt tokens computed for a trace, by stand-in engines whose caches fill.

Time is simulated. kvrelay's side is its real routing, borrower and guesses, called in this process.
The other side is the real vllm-router, which holds each request for as long as it would run.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import random
from collections import Counter, OrderedDict

import aiohttp
import uvloop
from aiohttp import web

from benchmarks import traces
from benchmarks.measure import Result, Row, start_router
from benchmarks.stand_in import member
from benchmarks.traces import Call
from harness.processes import free_port
from kvrelay.net.addresses import LOOPBACK
from kvrelay.serving_api.openai_api import BYTES_PER_TOKEN
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, Handoff, Origin
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_worker.frontend.loans.borrower import Borrower
from kvrelay_worker.frontend.loans.cache_guess import CacheGuess
from kvrelay_worker.frontend.loans.loan_rates import LoanRates
from kvrelay_worker.frontend.loans.spare_copies import spare_copy
from kvrelay_worker.frontend.peers.prefill_client import Prefilled
from kvrelay_worker.frontend.worker_status import FrontEndStatus

# Each pool has this many workers, each like a model of 70 billion weights on four H100s.
_POOL, _CACHE_TOKENS, _PREFILL_RATE, _STEP_S = 8, 640_000, 20_000, 0.025
# 320 KiB a token, at 25 GB/s. A lender answers within two steps.
_PULL_RATE, _LENDER_S = 76_000, 2 * _STEP_S
_AGENT_BLOCK = 128
# vllm-router's defaults first. It is given its best result.
_ROUTER_SETTINGS = (0.3, 64), (0.3, 4), (0.6, 4), (0.1, 8)


class _Cache:
    """Like vLLM's: blocks in use stay, and of the others the oldest goes first, by its tail."""

    def __init__(self, num_blocks):
        self._size, self._free, self._users = num_blocks, OrderedDict(), Counter()

    def num_cached(self, blocks):
        return sum(
            1 for _ in itertools.takewhile(lambda b: b in self._free or b in self._users, blocks)
        )

    def hold(self, blocks):
        self._users.update(blocks)
        for block in blocks:
            self._free.pop(block, None)
        while self._free and len(self._free) + len(self._users) > self._size:
            self._free.popitem(last=False)

    def release(self, blocks, spare_from=None):
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                self._free[block] = None
        for block in () if spare_from is None else blocks[spare_from:]:
            if block in self._free:
                self._free.move_to_end(block, last=False)


class _Replay:
    """Runs calls, and the events that they set off, in the order of simulated time."""

    def __init__(self, block_size):
        self.block_size, self.now_s, self.computed, self.waited_s = block_size, 0, 0, 0
        self._events, self._order, self._busy_until = [], itertools.count(), Counter()

    async def run(self, calls, serve):
        for call in calls:
            self._start(serve(call), call.at_s)
        while self._events:
            self.now_s, _, course = heapq.heappop(self._events)
            with contextlib.suppress(StopAsyncIteration):
                self._start(course, await anext(course))  # A course yields when it goes on.
        total = sum(call.prompt_tokens for call in calls)
        return self.computed / total, self.waited_s / len(calls)

    def whole_blocks(self, call):
        return call.blocks[: (call.prompt_tokens - 1) // self.block_size]

    def compute(self, name, call, num_cached, ready_s=0):
        """Queues the rest of the prompt on a worker, and returns when that ends."""
        tokens = call.prompt_tokens - num_cached * self.block_size
        end_s = max(self._busy_until[name], self.now_s + ready_s) + tokens / _PREFILL_RATE
        self._busy_until[name], self.computed = end_s, self.computed + tokens
        self.waited_s += end_s - call.at_s
        return end_s

    def _start(self, course, at_s):
        heapq.heappush(self._events, (at_s, next(self._order), course))


class _Rates(LoanRates):
    def waited(self, seconds):
        super().waited(_LENDER_S)


class _Worker:
    """The real front end's decisions, before a stand-in cache. Its tokens are ids of blocks."""

    def __init__(self, name, replay, workers, policy, has_spares):
        self._has_spares = has_spares
        self.member, self._workers, self._size = member(name), workers, replay.block_size
        worker, num_blocks = self.member.worker, _CACHE_TOKENS // replay.block_size
        worker.lends, worker.layout.block_size = True, replay.block_size
        self.member.status.total_blocks = self.member.status.free_blocks = num_blocks
        self.cache, self.guess = (
            _Cache(num_blocks),
            CacheGuess(replay.block_size, num_blocks, lambda: replay.now_s),
        )
        status = FrontEndStatus(self.member.status.role, 0)
        self.rates = status.rates = _Rates(lambda: replay.now_s)
        self.rates.tokens_per_s = _PREFILL_RATE
        self.borrower = Borrower(self, status, policy, lambda: worker)

    @contextlib.asynccontextmanager
    async def call(self, peer, fields, timeout_s):
        """In the place of a PrefillClient."""
        lender, blocks = self._workers[peer.id], fields["media"]
        lent, response = blocks[: lender.cache.num_cached(blocks)], pb.PrefillResponse()
        if len(lent) * self._size >= fields["loan"].min_tokens:
            response.handoff.CopyFrom(Handoff(num_tokens=len(lent) * self._size))
            lender.cache.hold(lent)
            lender.release(lent, fields["loan"].copy_is_spare)
        yield Prefilled(response, lambda: None)

    async def borrow(self, call, blocks, lenders):
        """Returns the blocks that it need not compute, and how long it took to get them."""
        own, lent = self.cache.num_cached(blocks), []

        async def pull(loan):
            lent.append(loan.response.handoff.num_tokens // self._size)

        # A real request's tokens would say what `media` does here.
        fields = {"token_ids": range(call.prompt_tokens), "cache_salt": "", "adapter": ""}
        guessed = self.guess.cached_tokens(blocks, call.prompt_tokens)
        self.guess.remember(blocks)
        await self.borrower.borrow(lenders, fields | {"media": blocks}, guessed, Origin(), pull)
        cached = max([own, *lent])
        pulled = (cached - own) * self._size
        self.rates.pulled(pulled, pulled / _PULL_RATE)
        return cached, len(lent) * _LENDER_S + pulled / _PULL_RATE

    def release(self, blocks, is_spare):
        is_spare = is_spare and self._has_spares
        self.cache.release(
            blocks, self.guess.mark_spare(blocks) // self._size if is_spare else None
        )


async def _kvrelay(calls, block_size, policy, has_spares=True):
    replay, workers = _Replay(block_size), {}
    for name in (f"{role}-{n}" for role in ("prefill", "decode") for n in range(_POOL)):
        workers[name] = _Worker(name, replay, workers, policy, has_spares)
    fleet = Fleet(lambda: replay.now_s)
    fleet.apply(WatchWorkersResponse(members=[worker.member for worker in workers.values()]))

    async def serve(call):
        text = _text(call, block_size, block_size * BYTES_PER_TOKEN).encode()
        choice = fleet.choose("model", Prefix.of([text], "model"))
        load, blocks = RequestLoad(fleet, choice), replay.whole_blocks(call)
        name = choice.prefills[0].worker.id
        prefill, decode = workers[name], workers[choice.decode.worker.id]
        lenders = [pb.Lender(peer={"id": v.worker.id}, share=share) for v, share in choice.lenders]
        share = decode.guess.cached_tokens(blocks, call.prompt_tokens) / call.prompt_tokens
        lenders = decode.borrower.lenders_with_self(lenders, share)
        loans_pay = prefill.borrower.min_tokens() < math.inf
        spare = loans_pay and spare_copy(prefill.guess.keeps_s(), decode.guess.keeps_s())
        num_cached, loan_s = await prefill.borrow(call, blocks, lenders)
        prefill.cache.hold(blocks)
        yield replay.compute(name, call, num_cached, loan_s)
        load.prefilled(name)
        prefill.release(blocks, spare == ROLE_PREFILL)
        unknown = (object() for _ in range(call.answer_tokens // block_size + 1))
        whole = (*blocks, *(call.answer_blocks or unknown))
        decode.cache.hold(whole)
        decode.guess.remember(blocks)
        yield replay.now_s + call.answer_tokens * _STEP_S
        decode.guess.remember(whole)
        decode.release(whole, spare == ROLE_DECODE)
        load.ended()

    return await replay.run(calls, serve)


async def _pooled(calls, block_size):
    """One cache as large as all sixteen, which has every prompt and answer only once."""
    replay, cache = _Replay(block_size), _Cache(2 * _POOL * _CACHE_TOKENS // block_size)
    turns = itertools.cycle(range(_POOL))

    async def serve(call):
        blocks = replay.whole_blocks(call)
        cached, whole = cache.num_cached(blocks), (*blocks, *call.answer_blocks)
        cache.hold(whole)
        yield replay.compute(next(turns), call, cached) + call.answer_tokens * _STEP_S
        cache.release(whole)

    return await replay.run(calls, serve)


async def _router(calls, block_size, folder, threshold, imbalance):
    """Only the prefill workers' caches count, since nothing there reads a decode worker's."""
    replay, arrived = _Replay(block_size), asyncio.Queue()
    ports = [free_port() for _ in range(_POOL)]
    caches = {port: _Cache(_CACHE_TOKENS // block_size) for port in ports}

    async def answer(request):
        if request.path.endswith("/render"):  # The router has a worker tokenize each prompt.
            token_ids = list((await request.json())["prompt"].encode())
            return web.json_response([{"token_ids": token_ids}])
        if request.method == "POST":
            arrived.put_nowait(
                (request.transport.get_extra_info("sockname")[1], done := asyncio.Event())
            )
            await done.wait()
        return web.json_response({})

    async def serve(call):
        body = {"model": "model", "prompt": _text(call, block_size, 16)}
        asked = asyncio.ensure_future(session.post(f"{router.url}/v1/completions", json=body))
        (port, done), blocks = await arrived.get(), replay.whole_blocks(call)
        cached = caches[port].num_cached(blocks)
        caches[port].hold(blocks)
        yield replay.compute(port, call, cached)
        caches[port].release(blocks)
        done.set()
        await (await asked).read()

    async with contextlib.AsyncExitStack() as stack:
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        stack.push_async_callback(runner.cleanup)
        for port in ports:
            await web.TCPSite(runner, LOOPBACK, port).start()
        flags = ["--cache-threshold", threshold, "--balance-abs-threshold", imbalance]
        flags += ["--worker-urls", *(f"http://{LOOPBACK}:{port}" for port in ports)]
        router = await asyncio.to_thread(start_router, stack, folder, *flags, policy="cache_aware")
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        session = aiohttp.ClientSession(connector=connector, timeout=timeout)
        await stack.enter_async_context(session)
        return await replay.run(calls, serve)


def _text(call, block_size, block_chars):
    """As long as the prompt, and equal to another's just where their blocks are."""
    text = "".join(f"{hash((block, 0)):016x}"[-16:] * (block_chars // 16) for block in call.blocks)
    return text[: call.prompt_tokens * block_chars // block_size + 1]


def agents(fullness):
    """Agents that add a tool's result to their context at each of 30 turns, ten minutes long.

    There are so many that their contexts take `fullness` times the room of the prefill caches.
    """
    draw, calls, ids = random.Random(0), [], itertools.count(100)
    # A context is 4,096 tokens of a shared prompt, and on average 22,000 more.
    for _ in range(round(fullness * _POOL * _CACHE_TOKENS / 22_000)):
        at_s = draw.uniform(0, 600)
        for _ in range(2):
            system = draw.randrange(3) * 32
            blocks = list(range(system, system + 32))
            for _ in range(30):
                blocks += itertools.islice(ids, draw.randint(2, 16))
                answer = tuple(itertools.islice(ids, draw.randint(1, 4)))
                size, length = len(blocks) * _AGENT_BLOCK + 1, len(answer) * _AGENT_BLOCK
                calls.append(Call(at_s, size, length, tuple(blocks), answer))
                blocks, at_s = [*blocks, *answer], at_s + draw.uniform(15, 25)
    return calls


def run(folder, paths):
    found = traces.of_kind(paths, ".jsonl").items()
    loads = {name: (traces.read_mooncake(path), traces.MOONCAKE_BLOCK, 1) for name, path in found}
    for fullness in 0.5, 1, 1.5:
        bound = 0.5 if fullness == 1 else 1
        loads[f"agents, {fullness:.0%} full"] = agents(fullness), _AGENT_BLOCK, bound
    names = "kvrelay", "No spare copies", "`--borrow never`", "vllm-router", "One pooled cache"
    rows, table = [], [["% of prompt tokens computed (seconds to the first token)", *names]]
    for name, (calls, size, bound) in loads.items():
        ours, alone = (uvloop.run(_kvrelay(calls, size, policy)) for policy in ("auto", "never"))
        by_age = uvloop.run(_kvrelay(calls, size, "auto", has_spares=False))
        theirs = min(uvloop.run(_router(calls, size, folder, *s)) for s in _ROUTER_SETTINGS)
        pooled = uvloop.run(_pooled(calls, size))
        cells = (
            f"{share * 100:.1f} ({s:.2f})" for share, s in (ours, by_age, alone, theirs, pooled)
        )
        table.append([name, *cells])
        what = f"Prompt tokens computed, {name}"
        rows.append(Row(what, ours[0] * 100, "vllm-router", theirs[0] * 100, "%", at_most=bound))
    return Result(rows, {"borrowing": table})
