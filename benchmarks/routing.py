"""Prefill tokens computed for a trace of conversations: a real gateway, and stand-in engines."""

import asyncio
import contextlib
import json
import random
from collections import defaultdict
from statistics import median

import aiohttp
import uvloop

from benchmarks.measure import Result, Row
from benchmarks.stand_in import decode_worker, member
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.server import GatewaySettings, open_gateway
from kvrelay_registry.server import open_registry

_CONVERSATIONS, _AT_ONCE, _BLOCK_TOKENS, _TOKEN_S = 96, 16, 16, 20e-6
_ROUNDS = 3
_FOUR = "cache-aware, 4 gateways"
_BLIND = "blind to caches"
_SET_UPS = {
    "cache-aware": {},
    _FOUR: {"num_gateways": 4},
    _BLIND: {"is_blind": True},
    "one shared cache": {"is_blind": True, "shares_one_cache": True},
}


class _Engines:
    """A word is a token. A prefill worker computes one prompt at a time, and keeps its blocks."""

    def __init__(self, shares_one_cache):
        self.computed = defaultdict(int)
        self._shares = shares_one_cache
        self._caches, self._turns = defaultdict(set), defaultdict(asyncio.Lock)

    async def __call__(self, scope, receive, send):
        messages, relayed = json.loads((await receive())["body"])["messages"], scope["relayed"]
        tokens = " ".join(m["content"] for m in messages).split()
        name = relayed.start.prefill_peers[0].id
        blocks, chained = [], 0
        for end in range(_BLOCK_TOKENS, len(tokens), _BLOCK_TOKENS):
            blocks.append(chained := hash((chained, *tokens[end - _BLOCK_TOKENS : end])))
        async with self._turns[name]:
            cache = self._caches[None if self._shares else name]
            missing = len(tokens) - _BLOCK_TOKENS * len(cache.intersection(blocks))
            await asyncio.sleep(missing * _TOKEN_S)
            cache.update(blocks)
        self.computed[name] += missing
        relayed.prefilled(name)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})


def _text(draw, least, most):
    return " ".join(f"w{draw.randrange(999)}" for _ in range(draw.randint(least, most)))


async def _converse(session, urls, numbers):
    for number in numbers:
        draw = random.Random(number)
        messages = [{"role": "system", "content": _text(random.Random(-1 - number % 3), 300, 800)}]
        for _ in range(draw.randint(4, 12)):
            messages.append({"role": "user", "content": _text(draw, 20, 300)})
            async with session.post(random.choice(urls), json={"messages": messages}) as response:
                assert response.status == 200
            messages.append({"role": "assistant", "content": _text(draw, 50, 300)})
            await asyncio.sleep(draw.uniform(0, 0.05))


async def _computed(is_blind=False, num_gateways=1, shares_one_cache=False):
    engines = _Engines(shares_one_cache)
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        registry = await enter(open_registry(Address(LOOPBACK, 0)))
        members = [await enter(decode_worker(f"decode-{n}", engines)) for n in range(2)]
        members += [member(f"prefill-{n}") for n in range(4)]
        settings = GatewaySettings([registry.address])
        gateways = [await enter(open_gateway(settings)) for _ in range(num_gateways)]
        await asyncio.sleep(0.5)  # For the registry's empty snapshot.
        for gateway in gateways:
            if is_blind:
                gateway.fleet.remember = lambda *_, **__: None
            gateway.fleet.apply(WatchWorkersResponse(members=members))
        session, numbers = await enter(aiohttp.ClientSession()), iter(range(_CONVERSATIONS))
        urls = [f"http://{gateway.http_address}/v1/chat/completions" for gateway in gateways]
        await asyncio.gather(*(_converse(session, urls, numbers) for _ in range(_AT_ONCE)))
    total = sum(engines.computed.values())
    return total / 1000, max(engines.computed.values()) / total * 100


def run(folder):
    thousands, shares = {}, {}
    for name, arguments in _SET_UPS.items():
        rounds = (uvloop.run(_computed(**arguments)) for _ in range(_ROUNDS))
        thousands[name], shares[name] = zip(*rounds, strict=True)
    what, one, four = "Prefill tokens computed", thousands["cache-aware"], thousands[_FOUR]
    shared = thousands["one shared cache"]
    rows = [
        Row(f"{what}, 4 workers", one, "one shared cache", shared, "thousand", at_most=1.1),
        Row(f"{what}, 4 gateways", four, "1 gateway", one, "thousand", at_most=1.05),
    ]
    table = [["Routing", "Tokens computed, thousands", "The busiest worker's share, %"]]
    table += [[name, median(thousands[name]), median(shares[name])] for name in _SET_UPS]
    return Result(rows, {"routing": table})
