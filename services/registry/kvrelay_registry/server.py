"""Wires one registry replica together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.tasks import until_first
from kvrelay.v1 import registry_pb2
from kvrelay.v1.registry_pb2_grpc import add_RegistryServiceServicer_to_server
from kvrelay_registry.memory_store import MemoryStore
from kvrelay_registry.metrics import Metrics
from kvrelay_registry.service import RegistryService
from kvrelay_registry.store import Store
from kvrelay_registry.watch import WorkerWatch

DEFAULT_LEASE_S = 10.0


@dataclass(frozen=True)
class Registry:
    """A registry replica that is listening. `run` keeps its watch and health status up to date."""

    address: Address
    metrics: Metrics
    _server: rpc.Server
    _watch: WorkerWatch

    async def run(self) -> None:
        await until_first(self._watch.run(), self._report_health())

    async def _report_health(self) -> None:
        while True:
            await self._server.set_health(self._watch.store_is_up)
            await asyncio.sleep(0.2)


async def _open_store(redis_url: str | None) -> Store:
    if not redis_url:
        return MemoryStore()
    from kvrelay_registry.redis_store import RedisStore  # Its client is slow to import.

    return await RedisStore.connect(redis_url)


@contextlib.asynccontextmanager
async def open_registry(
    listen: Address,
    redis_url: str | None = None,
    lease_s: float = DEFAULT_LEASE_S,
    network: Network = rpc.OPEN,
) -> AsyncIterator[Registry]:
    """Opens the store and starts listening. The caller must then await the replica's `run`."""
    store = await _open_store(redis_url)
    watch = WorkerWatch(store, lease_s)
    metrics = Metrics(watch)
    service = RegistryService(store, watch, metrics, lease_s)
    server = rpc.Server(
        registry_pb2.DESCRIPTOR, add_RegistryServiceServicer_to_server, service, network
    )
    try:
        await watch.reread()
        address = await server.start(listen)
        yield Registry(address, metrics, server, watch)
    finally:
        await server.stop()
        await store.close()
