"""Wires one gateway together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from kvrelay.discovery.reader import RegistryReader
from kvrelay.discovery.replicas import open_replicas
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address, listen
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks, until_first
from kvrelay.v1 import gateway_pb2
from kvrelay_gateway.api.admission import DEFAULT_MAX_REQUESTS, DEFAULT_MEMORY_MIB, Admission
from kvrelay_gateway.api.docs import Docs
from kvrelay_gateway.api.grpc_service import GrpcService, server_options
from kvrelay_gateway.api.http_app import HttpApp
from kvrelay_gateway.api.pages import Pages
from kvrelay_gateway.api.uvicorn_adapter import UvicornServer
from kvrelay_gateway.monitoring.metrics import gateway_metrics
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.monitoring.wanted import WorkersWanted
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.fleet import Fleet

# Time after the drain for the requests that are left to be told why they end.
_STOP_GRACE_S = 2


@dataclass(frozen=True)
class GatewaySettings:
    """The command's options. `cluster` secures calls to the fleet, and `public` clients' calls."""

    registry: Sequence[Address]
    host: str = LOOPBACK
    port: int = 0
    grpc_port: int = 0
    drain_s: int = 0
    max_requests: int = DEFAULT_MAX_REQUESTS
    cluster: Network = rpc.OPEN
    public: Network = rpc.OPEN
    request_memory_mib: int = DEFAULT_MEMORY_MIB
    unlogged_paths: str | None = None


@dataclass(frozen=True)
class Gateway:
    """A gateway that is listening."""

    http_address: Address
    grpc_address: Address
    fleet: Fleet
    _following: asyncio.Task[object]

    async def run(self) -> None:
        """Waits on the background tasks that follow the fleet, and raises if one fails.

        Cancelling it leaves them running, since requests need them during the drain.
        """
        await asyncio.shield(self._following)


@contextlib.asynccontextmanager
async def open_gateway(settings: GatewaySettings) -> AsyncIterator[Gateway]:
    """Starts listening. At the end, requests get `drain_s` to finish."""
    host = settings.host
    stop_s = settings.drain_s + _STOP_GRACE_S
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listen(Address(host, settings.port)))
        replicas = await stack.enter_async_context(
            open_replicas(settings.registry, settings.cluster)
        )
        fleet = Fleet()
        reader = RegistryReader(replicas)
        tasks = Tasks()
        monitor = Monitor(fleet, settings.unlogged_paths)
        pool = RelayPool(fleet, settings.cluster, monitor.count_background)
        admission = Admission(settings.max_requests, settings.request_memory_mib << 20)
        wanted = WorkersWanted(monitor.recent_load, fleet.members, lambda: reader.is_watching)
        metrics = gateway_metrics(
            monitor, wanted, admission.num_requests, lambda: reader.is_watching
        )
        stack.callback(monitor.access_log.flush)
        stack.push_async_callback(pool.close)
        stack.push_async_callback(tasks.cancel)

        grpc_server = rpc.Server(
            gateway_pb2.DESCRIPTOR,
            GrpcService.add_to,
            GrpcService(pool, monitor, admission),
            settings.public,
            "API key",
            server_options(),
        )
        grpc_address = await grpc_server.start(Address(host, settings.grpc_port))
        pages = Pages(monitor, metrics, admission, reader, settings.cluster, Docs(pool))
        app = HttpApp(pool, monitor, admission, pages, settings.public)
        http_server = UvicornServer(app, settings.public, stop_s)
        following = tasks.spawn(
            until_first(
                reader.watch(monitor.hear),
                pool.maintain(),
                monitor.sample_trends(),
                monitor.access_log.keep(),
                wanted.keep(),
            )
        )
        serving = asyncio.create_task(http_server.serve([listener]))
        try:
            yield Gateway(Address(host, listener.getsockname()[1]), grpc_address, fleet, following)
        finally:
            http_server.stop()
            stopped = asyncio.gather(serving, grpc_server.stop(stop_s))
            await asyncio.wait([stopped], timeout=settings.drain_s)
            await pool.close()
            await stopped
