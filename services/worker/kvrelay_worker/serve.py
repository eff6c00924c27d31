"""Wires together a worker that runs its own engine, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import os
import signal
from collections.abc import Sequence
from typing import Any

import grpc

from kvrelay.errors import SetupError
from kvrelay.tasks import until_first
from kvrelay.v1.control_pb2 import FrontReport
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.engine import generate, launch
from kvrelay_worker.front.control import Control
from kvrelay_worker.front.decode import DecodeService
from kvrelay_worker.front.dispatch import Dispatcher
from kvrelay_worker.front.lifecycle import (
    WorkerSettings,
    drain_on_signal,
    open_prefiller,
    open_server,
)
from kvrelay_worker.front.policy import PrefixGuess
from kvrelay_worker.front.prefill import PrefillService
from kvrelay_worker.front.tally import Tally

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


async def serve(settings: WorkerSettings, model: str, vllm_flags: Sequence[str]) -> None:
    # Loading blocks the loop, so only an exception can interrupt it.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    args = launch.parse_flags(model, vllm_flags)
    control, tally = Control(settings.connector.control_socket), Tally()
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        engine = await enter(
            launch.start_engine(args, _KV_ROLES[settings.role], settings.connector)
        )
        service: PrefillService | DecodeService
        if settings.role == "prefill":
            service = PrefillService(
                functools.partial(generate.compute_prompt, engine), control, tally
            )
        else:
            prefiller = await enter(open_prefiller(settings))
            threshold = settings.min_remote_tokens
            dispatcher = Dispatcher(prefiller, control, tally, _prefix_guess(engine), threshold)
            app = await enter(launch.openai_app(args, generate.DecodeEngine(engine, dispatcher)))
            service = DecodeService(app, tally)
        server, endpoint = await enter(open_server(settings, service))
        front = Worker(endpoint=endpoint, models=launch.served_models(args), pid=os.getpid())
        await until_first(
            _stay_in_fleet(control, front, tally),
            _watch_engine(engine),
            drain_on_signal(
                server, tally, settings.drain_s, lambda: control.member.status.pinned_blocks
            ),
        )


def _prefix_guess(engine: Any) -> PrefixGuess:
    cache = engine.vllm_config.cache_config
    return PrefixGuess(cache.block_size, cache.num_gpu_blocks if cache.enable_prefix_caching else 0)


async def _stay_in_fleet(control: Control, front: Worker, tally: Tally) -> None:
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await control.attach(lambda: FrontReport(worker=front, status=tally.status()))
    raise SetupError("the engine has died")


async def _watch_engine(engine: Any) -> None:
    while not engine.errored:
        await asyncio.sleep(0.5)
    raise SetupError("the engine has died")
