"""A stand-in engine that only paces out chunks. It is a kvrelay decode worker and an HTTP server.

Its arguments are the registry's address, its HTTP port, how many workers it poses as, and the
number in the first one's name.
"""

import asyncio
import contextlib
import random
import sys

import msgspec
import uvicorn
import uvloop

from harness.app_backend import serving_app
from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import open_replicas
from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.tasks import until_first
from kvrelay.v1 import fleet_pb2 as pb

STEP_S = 0.05
CHUNK = (
    b'data: {"id":"cmpl-8f14e45fceea167a","object":"text_completion","created":1798171589,'
    b'"model":"model","choices":[{"index":0,"text":" word","logprobs":null,"finish_reason":null,'
    b'"stop_reason":null,"prompt_token_ids":null,"token_ids":null}]}\n\n'
)
_WHOLE = b'{"choices":[],"data":[],"kv_transfer_params":{"do_remote_prefill":true}}'


class _Request(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1


class Engine:
    def __init__(self):
        self._step = asyncio.Event()

    async def run(self):
        while True:
            await asyncio.sleep(STEP_S)
            self._step.set()
            self._step.clear()

    async def __call__(self, scope, receive, send):
        request = msgspec.json.decode((await receive()).get("body") or b"{}", type=_Request)
        kind = b"text/event-stream" if request.stream else b"application/json"
        await send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]}
        )
        if not request.stream:
            await send({"type": "http.response.body", "body": _WHOLE})
            return
        if relayed := scope.get("relayed"):
            relayed.journal.next_prompt()
            relayed.prefilled(relayed.start.prefill_peers[0].id)
        for number in range(request.max_tokens or 1):
            if number:
                await self._step.wait()
            if relayed:
                relayed.journal.notes.steps.add(token_ids=[20_000])
            await send({"type": "http.response.body", "body": CHUNK, "more_body": True})
        if not request.max_tokens:  # It stays open.
            await receive()
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def member(name, endpoint=f"{LOOPBACK}:1"):
    role = pb.ROLE_PREFILL if name.startswith("prefill") else pb.ROLE_DECODE
    worker = pb.Worker(
        id=name,
        incarnation="1",
        protocol_version=PROTOCOL_VERSION,
        endpoint=endpoint,
        models=["model"],
        transports=["tcp"],
    )
    return pb.Member(worker=worker, status=pb.WorkerStatus(state=pb.WORKER_STATE_READY, role=role))


@contextlib.asynccontextmanager
async def decode_worker(name, app):
    async with serving_app(app, 1 << 20) as (_, endpoint):
        yield member(name, endpoint)


async def stay_busy(replicas, one):
    """Keeps a worker listed by a real Membership. Like a busy one, it always has news."""

    def describe():
        one.status.pulls += 1
        one.status.work.steps += 10
        return pb.Member(worker=one.worker, status=one.status)

    await asyncio.sleep(random.uniform(0, 3))  # Real workers are not in step.
    await Membership(replicas).keep(describe)


async def main(registry, port, num_workers, first_number=0):
    engine = Engine()
    config = uvicorn.Config(
        engine,
        LOOPBACK,
        int(port),
        lifespan="off",
        log_level="error",
        interface="asgi3",
        timeout_keep_alive=600,
    )
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        numbers = [int(first_number) + n for n in range(int(num_workers) // 2)]
        replicas = await enter(open_replicas([Address.parse(registry)], rpc.OPEN))
        members = [await enter(decode_worker(f"decode-{n}", engine)) for n in numbers]
        members += [member(f"prefill-{n}") for n in numbers]
        stays = (stay_busy(replicas, one) for one in members)
        await until_first(engine.run(), uvicorn.Server(config).serve(), *stays)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
