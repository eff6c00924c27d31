"""The kinds of request that `routes.py` times, and the clients that send them."""

import asyncio
import base64
import io
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass

import grpc
from PIL import Image

from harness.models import story
from kvrelay.client_requests import generate_request
from kvrelay.v1.gateway_pb2 import GenerateStreamRequest
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceStub

_TEXT = re.compile(rb'"(?:text|content|delta)": ?"((?:[^"\\]|\\.)*)"')
_WORDS = "the old man had a small place by the water and two children found his book"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
_TOOLS = [
    {"type": "function", "function": {"name": f"tool_{n}", "parameters": _PARAMETERS}}
    for n in range(40)
]
_CHAT = "/v1/chat/completions"


async def over_http(server, work, body):
    """Each client returns a function for the answer's text, so that reading that is not timed."""
    async with server.session.post(server.url + work.path, json=body, headers=work.headers) as got:
        data = await got.read()
    assert got.status == 200, data
    return lambda: "".join(json.loads(b'"%s"' % text) for text in _TEXT.findall(data))


async def over_grpc(fleet, work, body):
    options = {name: value for name, value in body.items() if name not in ("prompt", "stream")}
    request = GenerateStreamRequest(request=generate_request(body["prompt"], options, streams=True))
    responses = [r async for r in GatewayServiceStub(fleet.channel).GenerateStream(request)]
    return lambda: "".join(choice.text for r in responses for choice in r.chunk.choices)


async def over_client(fleet, work, body):
    answer = fleet.grpc.generate(**body)
    return lambda: "".join(choice.text for choice in answer.choices)


@dataclass(frozen=True)
class Work:
    what: str
    # From a number. Two numbers' prompts share no block.
    body: Callable[[int], dict]
    path: str = "/v1/completions"
    count: int = 8
    at_once: int = 1
    at_most: float | None = None
    # So much more than the plain server's time meets the target too.
    or_more_ms: float = 0
    # How the fleet is asked. The plain server is always asked over HTTP.
    client: Callable = over_http
    headers: dict | None = None


def _ids(length, number):
    start = random.Random(number).choices(range(3, 2000), k=4)
    return (start + story(500) * (1 + length // 500))[:length]


def _words(count, number):
    return " ".join(random.Random(number).choices(_WORDS.split(), k=count))


def completion(length, max_tokens, **more):
    fields = {"max_tokens": max_tokens, "ignore_eos": True} | more
    return lambda number: {"prompt": _ids(length, number), **fields}


def _batch(number):
    return {"prompt": [_ids(100, 32 * number + n) for n in range(32)], "max_tokens": 4}


def _chat(**more):
    fields = {"max_tokens": 32, "stream": True} | more
    return lambda number: {"messages": [{"role": "user", "content": _words(60, number)}], **fields}


def _response(number):
    return {"input": _words(60, number), "max_output_tokens": 32, "stream": True}


def _pictures(count):
    def part(seed):
        file = io.BytesIO()
        Image.frombytes("RGB", (256, 256), random.Random(seed).randbytes(3 << 16)).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def body(number):
        content = [part(count * number + n) for n in range(count)]
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 8}

    return body


_STREAM = completion(100, 32, stream=True)
ON_TEXT = [
    Work("32 prompts of 100 tokens in one request, 4 tokens each", _batch, count=2, at_most=1.15),
    Work(
        "One unstreamed token for a prompt of 300",
        completion(300, 1),
        count=24,
        at_most=1.15,
        or_more_ms=2,
    ),
    Work("192 streams of 32 tokens, 64 at once", _STREAM, count=192, at_once=64, at_most=1.15),
    Work("One stream of 32 tokens, on chat", _chat(), _CHAT, count=4, at_most=1.1),
    Work("The same on Messages", _chat(), "/v1/messages", count=4, at_most=1.1),
    Work("The same on Responses", _response, "/v1/responses", count=4, at_most=1.1),
    Work("The same as a completion, over gRPC", _STREAM, count=4, client=over_grpc),
    Work("The same, unstreamed, by `Client`", completion(100, 32), count=4, client=over_client),
    Work("One token for a prompt of 3", completion(3, 1), count=24),
    Work("The same by `Client`", completion(3, 1), count=24, client=over_client),
    Work("32 prompts in one request, by `Client`", _batch, count=2, client=over_client),
    Work("A chat with 40 tools", _chat(tools=_TOOLS), _CHAT, count=4),
    Work("64 choices of 8 tokens", completion(900, 8, n=64, temperature=1, seed=1), count=2),
    Work(
        "A stream with 20 logprobs a token", completion(900, 32, logprobs=20, stream=True), count=2
    ),
    Work(
        "640 streams of 8 tokens at once", completion(100, 8, stream=True), count=640, at_once=640
    ),
    Work(
        "The same over gRPC",
        completion(100, 8, stream=True),
        count=640,
        at_once=640,
        client=over_grpc,
    ),
    Work("`/tokenize`", lambda number: {"prompt": _words(60, number)}, "/tokenize", count=48),
]
ON_LONG_TEXT = [Work("4 tokens for a prompt of 100,000", completion(100_000, 4), count=1)]
ON_IMAGES = [
    Work("8 tokens about an image", _pictures(1), _CHAT, count=4),
    Work("The same about 12 images", _pictures(12), _CHAT, count=2),
]


def connect(fleet):
    return grpc.aio.insecure_channel(fleet.grpc_address)


async def send_all(client, server, work, bodies):
    turns = asyncio.Semaphore(work.at_once)

    async def send(body):
        async with turns:
            return await client(server, work, body)

    return await asyncio.gather(*map(send, bodies))
