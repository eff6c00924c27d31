"""The gateway's reading of the registry."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from kvrelay.discovery.replicas import Replicas
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import HandoffSummary

log = logging.getLogger(__name__)

_TIMEOUT_S = 2.0


class RegistryReader:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    async def watch(self, apply: Callable[[pb.WatchWorkersResponse], None]) -> None:
        """While the registry is down, the gateway goes on with the workers that it knows."""
        replicas, warned = self._replicas, False
        while True:
            try:
                async for change in replicas.stub.WatchWorkers(pb.WatchWorkersRequest()):
                    warned = False
                    apply(change)
            except grpc.aio.AioRpcError as error:
                if not warned:
                    log.warning(
                        "cannot watch the registry at %s: %s", replicas.address, error.details()
                    )
                warned = True
            replicas.try_next()
            await asyncio.sleep(0.2)

    async def handoffs(self) -> list[HandoffSummary] | None:
        """None if the registry is down."""
        try:
            response = await self._replicas.stub.ListHandoffs(
                pb.ListHandoffsRequest(), timeout=_TIMEOUT_S
            )
        except grpc.aio.AioRpcError:
            return None
        return list(response.handoffs)
