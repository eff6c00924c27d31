"""How a front end starts and stops, whether its engine is its own or attached."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import REGISTRY

from kvrelay import rpc
from kvrelay.addresses import Address
from kvrelay.metrics import WorkersCollector, serving_metrics
from kvrelay.tasks import Tasks, stop_signal, until_first
from kvrelay.v1 import worker_pb2
from kvrelay.v1.fleet_pb2 import Member
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_worker.frontend.prefill_client import Prefiller
from kvrelay_worker.frontend.vitals import Vitals
from kvrelay_worker.frontend.worker_status import Tally
from kvrelay_worker.settings import ConnectorSettings

log = logging.getLogger(__name__)

# Time for gateways to hear that this worker is draining.
_DRAIN_NOTICE_S = 1.5


@dataclass(frozen=True)
class WorkerSettings:
    role: str
    grpc_port: int
    metrics_port: int
    min_remote_tokens: int
    prefill_timeout_s: float
    drain_s: float
    max_requests: int
    max_backlog_s: float
    recomputes: bool
    connector: ConnectorSettings

    def new_tally(self) -> Tally:
        return Tally(self.max_requests, self.max_backlog_s)


@dataclass(frozen=True)
class Front:
    """One worker in the fleet. A process has several under data parallelism."""

    # Where others reach it.
    endpoint: str
    tally: Tally
    pinned_blocks: Callable[[], int]


@contextlib.asynccontextmanager
async def open_front(
    settings: WorkerSettings,
    service: WorkerServiceServicer,
    tally: Tally,
    vitals: Vitals,
    pinned_blocks: Callable[[], int] = lambda: 0,
) -> AsyncIterator[Front]:
    connector = settings.connector
    port = settings.grpc_port and settings.grpc_port + connector.engine_index
    server = rpc.Server(
        worker_pb2.DESCRIPTOR, add_WorkerServiceServicer_to_server, service, connector.network()
    )
    tasks = Tasks()
    try:
        address = await server.start(Address(connector.host, port))
        log.info("%s is serving at %s", connector.worker_id, address)
        endpoint = str(Address(connector.advertise_host, address.port))
        tasks.spawn(_report_health(server, tally, vitals, connector.peer_timeout_seconds))
        yield Front(endpoint, tally, pinned_blocks)
    finally:
        await tasks.cancel()
        await server.stop()


async def _report_health(
    server: rpc.Server, tally: Tally, vitals: Vitals, timeout_s: float
) -> None:
    while True:
        await server.set_serving(not tally.draining and vitals.silent_s() < timeout_s)
        await asyncio.sleep(1)


@contextlib.asynccontextmanager
async def open_prefiller(settings: WorkerSettings) -> AsyncIterator[Prefiller]:
    prefiller, tasks = Prefiller(settings.prefill_timeout_s, settings.connector.network()), Tasks()
    tasks.spawn(prefiller.close_idle_channels())
    try:
        yield prefiller
    finally:
        await tasks.cancel()


@contextlib.contextmanager
def open_metrics(
    settings: WorkerSettings, members: Callable[[], Sequence[Member]]
) -> Iterator[str]:
    """Yields their endpoint. vLLM keeps its own in the same registry."""
    REGISTRY.register(WorkersCollector(members))
    with serving_metrics(Address(settings.connector.host, settings.metrics_port), REGISTRY) as port:
        yield str(Address(settings.connector.advertise_host, port))


async def drain_on_signal(fronts: Sequence[Front], drain_s: float) -> None:
    """A Drain call counts as the signal."""

    async def drain_call() -> None:
        while not any(front.tally.draining for front in fronts):
            await asyncio.sleep(0.5)

    await until_first(stop_signal(), drain_call())
    log.info("draining for up to %g s; signal again to stop at once", drain_s)
    for front in fronts:
        front.tally.draining = True

    async def drained() -> None:
        deadline = time.monotonic() + drain_s
        await asyncio.sleep(min(drain_s, _DRAIN_NOTICE_S))
        for front in fronts:
            front.tally.closed = True
        idle_checks = 0
        # Twice, so that the connector's count of pins is newer than the last request's end.
        while idle_checks < 2 and time.monotonic() < deadline:
            busy = any(front.tally.running_requests or front.pinned_blocks() for front in fronts)
            idle_checks = 0 if busy else idle_checks + 1
            await asyncio.sleep(0.3)

    await until_first(drained(), stop_signal())
