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
    """A gateway's calls to the registry: it watches the workers, and lists the handoffs."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    async def watch(self, apply: Callable[[pb.WatchWorkersResponse], None]) -> None:
        """Calls `apply` with each change to the fleet. It retries across the replicas forever."""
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
        """Returns the live handoffs, or None if the registry is down."""
        try:
            response = await self._replicas.stub.ListHandoffs(
                pb.ListHandoffsRequest(), timeout=_TIMEOUT_S
            )
        except grpc.aio.AioRpcError:
            return None
        return list(response.handoffs)
