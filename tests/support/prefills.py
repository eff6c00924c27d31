"""A peer's request to a real worker, made by hand."""

import asyncio
import contextlib

from kvrelay.net import rpc
from kvrelay.net.pipe import dial
from kvrelay.tasks import until_first
from kvrelay.v1.worker_pb2 import PrefillCommands, PrefillEvents, PrefillsRequest
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub


@contextlib.asynccontextmanager
async def prefills_pipe(worker, network=rpc.OPEN):
    async with rpc.channel(worker["endpoint"], network) as channel:
        asked = PrefillsRequest(incarnation=worker["incarnation"])
        call = WorkerServiceStub(channel).Prefills(asked, timeout=60)
        async with dial(call, worker["endpoint"], network, PrefillEvents) as pipe:
            yield pipe


@contextlib.contextmanager
def prefill_answer(worker, network=rpc.OPEN, **fields):
    """Yields the event that answers a PrefillRequest, which stays open until the block ends."""
    stack = contextlib.AsyncExitStack()

    async def ask():
        pipe = await stack.enter_async_context(prefills_pipe(worker, network))
        answer = asyncio.Future()

        def take(message):
            for event in message.events:
                if not (event.taken or answer.done()):
                    answer.set_result(event)

        pipe.write(PrefillCommands(commands=[{"id": 1, "start": fields}]))
        await until_first(pipe.read(take), asyncio.wait([answer]))
        return answer.result()

    with asyncio.Runner() as runner:
        try:
            yield runner.run(ask())
        finally:
            runner.run(stack.aclose())
