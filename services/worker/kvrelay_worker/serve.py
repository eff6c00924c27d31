"""Wires one worker together, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from kvrelay import rpc
from kvrelay.addresses import Address
from kvrelay.errors import SetupError
from kvrelay.tasks import Tasks, stop_signal, until_first
from kvrelay.v1 import worker_pb2
from kvrelay.v1.control_pb2 import FrontReport
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_worker.connector.settings import ConnectorSettings
from kvrelay_worker.engine import generate, launch
from kvrelay_worker.front.control import Control
from kvrelay_worker.front.decode import DecodeService
from kvrelay_worker.front.dispatch import Dispatcher
from kvrelay_worker.front.policy import PrefixGuess
from kvrelay_worker.front.prefill import PrefillService
from kvrelay_worker.front.prefiller import Prefiller
from kvrelay_worker.front.tally import Tally

log = logging.getLogger(__name__)

# Time for gateways to hear that this worker is draining.
_DRAIN_NOTICE_S = 1.5
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


@dataclass(frozen=True)
class WorkerSettings:
    model: str
    role: str
    vllm_flags: Sequence[str]
    grpc_port: int
    min_remote_tokens: int
    prefill_timeout_s: float
    drain_s: float
    connector: ConnectorSettings


async def serve(settings: WorkerSettings) -> None:
    # Loading blocks the loop, so only an exception can interrupt it.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    args = launch.parse_flags(settings.model, settings.vllm_flags)
    control, tally = Control(settings.connector.control_socket), Tally()
    async with contextlib.AsyncExitStack() as stack:
        engine = await stack.enter_async_context(
            launch.start_engine(args, _KV_ROLES[settings.role], settings.connector)
        )
        service: WorkerServiceServicer
        if settings.role == "prefill":
            compute = functools.partial(generate.compute_prompt, engine)
            service = PrefillService(compute, control, tally)
        else:
            dispatcher = _dispatcher(settings, engine, control, tally, stack)
            app = launch.openai_app(args, generate.DecodeEngine(engine, dispatcher))
            service = DecodeService(await stack.enter_async_context(app), tally)
        server = rpc.Server(worker_pb2.DESCRIPTOR, add_WorkerServiceServicer_to_server, service)
        stack.push_async_callback(server.stop)
        address = await server.start(Address(settings.connector.host, settings.grpc_port))
        front = Worker(
            endpoint=str(Address(settings.connector.advertise_host, address.port)),
            models=launch.served_models(args),
            pid=os.getpid(),
        )
        log.info("%s is serving at %s", settings.connector.worker_id, address)
        await until_first(
            _stay_in_fleet(control, front, tally),
            _watch_engine(engine),
            _drain_on_signal(server, control, tally, settings.drain_s),
        )


def _dispatcher(
    settings: WorkerSettings,
    engine: Any,
    control: Control,
    tally: Tally,
    stack: contextlib.AsyncExitStack,
) -> Dispatcher:
    prefiller, tasks = Prefiller(settings.prefill_timeout_s), Tasks()
    tasks.spawn(prefiller.close_idle_channels())
    stack.push_async_callback(tasks.cancel)
    cache = engine.vllm_config.cache_config
    guess = PrefixGuess(
        cache.block_size, cache.num_gpu_blocks if cache.enable_prefix_caching else 0
    )
    return Dispatcher(prefiller, control, tally, guess, settings.min_remote_tokens)


async def _stay_in_fleet(control: Control, front: Worker, tally: Tally) -> None:
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await control.attach(lambda: FrontReport(worker=front, status=tally.status()))
    raise SetupError("the engine has died")


async def _watch_engine(engine: Any) -> None:
    while not engine.errored:
        await asyncio.sleep(0.5)
    raise SetupError("the engine has died")


async def _drain_on_signal(
    server: rpc.Server, control: Control, tally: Tally, drain_s: float
) -> None:
    await stop_signal()
    log.info("draining for up to %g s; signal again to stop at once", drain_s)
    tally.draining = True
    await server.set_serving(False)

    async def drained() -> None:
        deadline = time.monotonic() + drain_s
        await asyncio.sleep(min(drain_s, _DRAIN_NOTICE_S))
        idle_checks = 0
        # Twice, so that the connector's count of pins is newer than the last request's end.
        while idle_checks < 2 and time.monotonic() < deadline:
            busy = tally.running_requests or control.member.status.pinned_blocks
            idle_checks = 0 if busy else idle_checks + 1
            await asyncio.sleep(0.3)

    await until_first(drained(), stop_signal())
