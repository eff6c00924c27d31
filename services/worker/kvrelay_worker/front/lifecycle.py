"""How a front end starts and stops, whether its engine is its own or attached."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from kvrelay import rpc
from kvrelay.addresses import Address
from kvrelay.tasks import Tasks, stop_signal, until_first
from kvrelay.v1 import worker_pb2
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_worker.connector.settings import ConnectorSettings
from kvrelay_worker.front.prefiller import Prefiller
from kvrelay_worker.front.tally import Tally

log = logging.getLogger(__name__)

# Time for gateways to hear that this worker is draining.
_DRAIN_NOTICE_S = 1.5


@dataclass(frozen=True)
class WorkerSettings:
    role: str
    grpc_port: int
    min_remote_tokens: int
    prefill_timeout_s: float
    drain_s: float
    connector: ConnectorSettings


@contextlib.asynccontextmanager
async def open_server(
    settings: WorkerSettings, service: WorkerServiceServicer
) -> AsyncIterator[tuple[rpc.Server, str]]:
    """Also gives the endpoint to advertise."""
    server = rpc.Server(worker_pb2.DESCRIPTOR, add_WorkerServiceServicer_to_server, service)
    try:
        address = await server.start(Address(settings.connector.host, settings.grpc_port))
        log.info("%s is serving at %s", settings.connector.worker_id, address)
        yield server, str(Address(settings.connector.advertise_host, address.port))
    finally:
        await server.stop()


@contextlib.asynccontextmanager
async def open_prefiller(settings: WorkerSettings) -> AsyncIterator[Prefiller]:
    prefiller, tasks = Prefiller(settings.prefill_timeout_s), Tasks()
    tasks.spawn(prefiller.close_idle_channels())
    try:
        yield prefiller
    finally:
        await tasks.cancel()


async def drain_on_signal(
    server: rpc.Server, tally: Tally, drain_s: float, pinned_blocks: Callable[[], int] = lambda: 0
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
            idle_checks = 0 if tally.running_requests or pinned_blocks() else idle_checks + 1
            await asyncio.sleep(0.3)

    await until_first(drained(), stop_signal())
