"""The registry that a stock vLLM server hosts at its `kv_port` when none is named."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from importlib.metadata import entry_points

import grpc

from kvrelay.errors import SetupError
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks
from kvrelay.v1.registry_pb2 import ListWorkersRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

log = logging.getLogger(__name__)

_TAKEOVER_INTERVAL_S = 1.0
_START_TIMEOUT_S = 10.0


@contextlib.asynccontextmanager
async def embedded_registry(address: Address, network: Network) -> AsyncIterator[None]:
    """Makes sure that a registry answers at the address, by hosting it if no one else does.

    Producers on one machine share the first one's, and another takes over when it ends.
    """
    open_registry = entry_points(group="kvrelay.embedded")["registry"].load()
    tasks = Tasks()

    async def host() -> None:
        while True:
            with contextlib.suppress(SetupError):  # The port is busy.
                async with open_registry(address, network=network) as registry:
                    log.info("hosting a registry at %s", address)
                    await registry.run()
            await asyncio.sleep(_TAKEOVER_INTERVAL_S)

    tasks.spawn(host())
    try:
        if not await _answers(address, network):
            raise SetupError(
                f"kv_port {address.port} is in use, and not by a registry of this fleet"
            )
        yield
    finally:
        await tasks.cancel()


async def _answers(address: Address, network: Network) -> bool:
    async with rpc.channel(str(address), network) as channel:
        try:
            registry = RegistryServiceStub(channel)
            await registry.ListWorkers(
                ListWorkersRequest(), timeout=_START_TIMEOUT_S, wait_for_ready=True
            )
        except grpc.aio.AioRpcError:
            return False
    return True
