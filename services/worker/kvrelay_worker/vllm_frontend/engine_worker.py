"""Wires together a worker that runs its own engine, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import os
import signal
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import grpc

from kvrelay.errors import SetupError
from kvrelay.tasks import until_first
from kvrelay.v1.control_pb2 import FrontReport
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer
from kvrelay_worker.frontend.backend import PrefillService
from kvrelay_worker.frontend.connector_client import Control
from kvrelay_worker.frontend.dispatcher import Dispatcher
from kvrelay_worker.frontend.lifecycle import (
    Front,
    WorkerSettings,
    drain_on_signal,
    open_front,
    open_metrics,
    open_prefiller,
)
from kvrelay_worker.frontend.service import DecodeService
from kvrelay_worker.frontend.vitals import Vitals
from kvrelay_worker.frontend.worker_status import Tally
from kvrelay_worker.kv.identity import adapter_digest
from kvrelay_worker.local_prefill import PrefixGuess
from kvrelay_worker.vllm_frontend import engine_client, launch

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}

# For each data-parallel engine, the line to its connector and its counters.
_Lines = Sequence[tuple[Control, Tally]]


async def serve(settings: WorkerSettings, model: str, vllm_flags: Sequence[str]) -> None:
    # Loading blocks the loop, so only an exception can interrupt it.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    args = launch.parse_flags(model, vllm_flags)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        engine = await enter(
            launch.start_engine(args, _KV_ROLES[settings.role], settings.connector)
        )
        parallel = engine.vllm_config.parallel_config
        connectors = [
            settings.connector.for_engine(index, parallel.world_size)
            for index in range(parallel.data_parallel_size)
        ]
        lines = [
            (Control(connector.control_socket), settings.new_tally()) for connector in connectors
        ]
        make_services = _prefill_services if settings.role == "prefill" else _decode_services
        services = await make_services(settings, args, engine, lines, stack)
        adapters = {name: adapter_digest(path) for name, path in launch.adapters(args).items()}
        described = Worker(models=launch.served_models(args), adapters=adapters, pid=os.getpid())
        metrics = open_metrics(settings, lambda: [control.member for control, _ in lines])
        described.metrics_endpoint = stack.enter_context(metrics)
        fronts, presences = [], []
        for connector, service, (control, tally) in zip(connectors, services, lines, strict=True):
            own = replace(settings, connector=connector)
            vitals = _vitals(engine, control)
            fronts.append(
                await enter(open_front(own, service, tally, vitals, control.pinned_blocks))
            )
            presences.append(_stay_in_fleet(control, described, fronts[-1]))
        await until_first(
            *presences, _watch_engine(engine), drain_on_signal(fronts, settings.drain_s)
        )


async def _prefill_services(
    settings: WorkerSettings, args: Namespace, engine: Any, lines: _Lines, stack: AsyncExitStack
) -> Sequence[WorkerServiceServicer]:
    prefill = engine_client.PrefillEngine(engine)
    await prefill.load_adapters(launch.adapters(args))
    timeout_s = settings.connector.peer_timeout_seconds
    return [
        PrefillService(functools.partial(prefill.compute, i), *line, timeout_s)
        for i, line in enumerate(lines)
    ]


async def _decode_services(
    settings: WorkerSettings, args: Namespace, engine: Any, lines: _Lines, stack: AsyncExitStack
) -> Sequence[WorkerServiceServicer]:
    prefiller = await stack.enter_async_context(open_prefiller(settings))
    cache = engine.vllm_config.cache_config
    capacity = cache.num_gpu_blocks // len(lines) if cache.enable_prefix_caching else 0
    dispatchers = [
        Dispatcher(
            prefiller,
            *line,
            PrefixGuess(cache.block_size, capacity),
            settings.min_remote_tokens,
            settings.recomputes,
        )
        for line in lines
    ]
    wrapped = engine_client.DecodeEngine(engine, dispatchers)
    app = await stack.enter_async_context(launch.openai_app(args, wrapped))
    return [
        DecodeService(app, tally, _vitals(engine, control), index)
        for index, (control, tally) in enumerate(lines)
    ]


def _vitals(engine: Any, control: Control) -> Vitals:
    return Vitals(lambda: bool(engine.errored), control.silent_s)


async def _stay_in_fleet(control: Control, described: Worker, front: Front) -> None:
    worker = Worker(endpoint=front.endpoint)
    worker.MergeFrom(described)
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await control.attach(lambda: FrontReport(worker=worker, status=front.tally.status()))
    raise SetupError("the engine has died")


async def _watch_engine(engine: Any) -> None:
    while not engine.errored:
        await asyncio.sleep(1)
    raise SetupError("the engine has died")
