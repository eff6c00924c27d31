"""The gateway's reading of the registry."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import HandoffSummary
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

log = logging.getLogger(__name__)

_TIMEOUT_S = 2.0


class RegistryReader:
    def __init__(self, channel: grpc.aio.Channel, address: str) -> None:
        self._stub = RegistryServiceStub(channel)
        self._address = address

    async def watch(self, apply: Callable[[pb.WatchWorkersResponse], None]) -> None:
        """While the registry is down, the gateway goes on with the workers that it knows."""
        warned = False
        while True:
            try:
                async for change in self._stub.WatchWorkers(pb.WatchWorkersRequest()):
                    warned = False
                    apply(change)
            except grpc.aio.AioRpcError as error:
                if not warned:
                    log.warning(
                        "cannot watch the registry at %s: %s", self._address, error.details()
                    )
                warned = True
            await asyncio.sleep(0.2)

    async def handoffs(self) -> list[HandoffSummary] | None:
        """None if the registry is down."""
        try:
            response = await self._stub.ListHandoffs(pb.ListHandoffsRequest(), timeout=_TIMEOUT_S)
        except grpc.aio.AioRpcError:
            return None
        return list(response.handoffs)
