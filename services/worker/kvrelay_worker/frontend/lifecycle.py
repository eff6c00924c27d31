"""Runs a front end: opens its ports, keeps it in the fleet, and drains it when told to stop."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from prometheus_client import REGISTRY, CollectorRegistry

from kvrelay.errors import SetupError
from kvrelay.fleet.roles import role_name
from kvrelay.memory import collect_in_larger_batches, reuse_freed_pages
from kvrelay.net import rpc
from kvrelay.net.addresses import Address, nth_port
from kvrelay.tasks import StopSignals, never_preempt, until_first
from kvrelay.telemetry.metrics import LabelledCollector, WorkersCollector, serving_metrics
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.frontend.backend import Backend
from kvrelay_worker.frontend.local_engines import EngineState, LocalEngines
from kvrelay_worker.frontend.service import WorkerService
from kvrelay_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

# Time for gateways to hear that this worker is draining.
_DRAIN_NOTICE_S = 1.5
_REPORT_INTERVAL_S = 0.5


async def run_front_end(
    settings: WorkerSettings, backends: Sequence[Backend], engines: LocalEngines, first: int = 0
) -> None:
    """Serves the backends until they have drained. Raises SetupError if one cannot go on.

    Under data parallelism there are several backends, and each is a worker of its own. They are
    the `engines` from number `first` on, and other processes serve any others.
    """
    host = settings.connector.host
    advertised = settings.connector.advertise_host
    network = settings.connector.network()
    never_preempt()  # The engines have started, and do not inherit it.
    collect_in_larger_batches()
    reuse_freed_pages()
    async with AsyncExitStack() as stack:
        registry = _metrics(settings.connector.worker_id, backends)
        metrics = serving_metrics(Address(host, settings.metrics_port), registry)
        metrics_endpoint = str(Address(advertised, stack.enter_context(metrics)))
        running = []
        for index, backend in enumerate(backends):
            service = WorkerService(backend, network, settings.unlogged_paths)
            grpc_port = nth_port(settings.grpc_port, index)
            serving = service.serving(
                Address(host, grpc_port), nth_port(settings.request_port, index)
            )
            server, address = await stack.enter_async_context(serving)
            log.info("%s is serving at %s", settings.connector.worker_id, address)
            endpoint = str(Address(advertised, address.port))
            worker = Worker(endpoint=endpoint, metrics_endpoint=metrics_endpoint, pid=os.getpid())
            worker.max_silence_ms = round(settings.max_step_seconds * 1000)
            reporting = _report(server, backend, engines, first + index, network.peer_timeout_s)
            running += [backend.stay_in_fleet(worker), reporting]
        await until_first(*running, _drain_on_signal(backends, engines, settings.drain_seconds))
    for backend in backends:
        if backend.status.exit_error:
            raise SetupError(backend.status.exit_error)


def _metrics(worker_id: str, backends: Sequence[Backend]) -> CollectorRegistry:
    """The worker's own metrics, and vLLM's with labels for the worker and its role.

    vLLM's series count only this engine's part of a request, so they must say whose they are.
    """

    def labels() -> dict[str, str]:
        return {"worker": worker_id, "role": role_name(backends[0].status.role)}

    registry = CollectorRegistry()
    registry.register(LabelledCollector(REGISTRY, "vllm:", labels))
    registry.register(WorkersCollector(lambda: [backend.member() for backend in backends]))
    return registry


async def _report(
    server: rpc.Server, backend: Backend, engines: LocalEngines, index: int, max_silence_s: float
) -> None:
    """Shares this engine's state. Each port's health is that of all the worker's engines."""
    while True:
        status = backend.status
        if status.draining:
            engines.drain()
        # It counts as busy until it is closed, so that no other engine leaves before that.
        is_idle = status.closed and not status.running_requests
        is_idle = is_idle and not backend.member().status.pinned_blocks
        state = EngineState(
            answers=backend.silent_s() < max_silence_s,
            has_joined=backend.has_joined(),
            is_busy=not is_idle,
            has_stranded_requests=bool(status.stranded),
        )
        engines.report(index, state)
        await server.set_health(engines.are_serving, engines.are_alive)
        await asyncio.sleep(_REPORT_INTERVAL_S / (2 if status.draining else 1))


async def _drain_on_signal(
    backends: Sequence[Backend], engines: LocalEngines, drain_s: float
) -> None:
    """Waits for SIGTERM, SIGINT or a Drain call, and then for the running requests.

    Only a second signal cuts that short: Kubernetes sends the first even to a worker that drains.
    """
    signals = StopSignals()
    await until_first(signals.wait_for(1), _until(lambda: engines.are_draining))
    log.info("draining for up to %g s; a second signal stops it at once", drain_s)
    for backend in backends:
        backend.status.draining = True
    stopped = signals.wait_for(2), _until(lambda: engines.must_stop)
    await until_first(_drain(backends, engines, drain_s), *stopped)


async def _drain(backends: Sequence[Backend], engines: LocalEngines, drain_s: float) -> None:
    deadline = time.monotonic() + drain_s
    await asyncio.sleep(min(drain_s, _DRAIN_NOTICE_S))
    for backend in backends:
        backend.status.closed = True
    idle_checks = 0
    # Twice, so that the connector's count of pins is newer than the last request's end.
    while idle_checks < 2 and time.monotonic() < deadline:
        await asyncio.sleep(0.3)
        idle_checks = idle_checks + 1 if engines.are_idle else 0
    if drain_s and not idle_checks and engines.have_stranded_requests:
        log.warning("no other worker can go on with some requests, so it lets them finish")
        await _until(lambda: not engines.have_stranded_requests)
        await asyncio.sleep(_REPORT_INTERVAL_S)  # For their last events to leave.


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(_REPORT_INTERVAL_S / 2)
