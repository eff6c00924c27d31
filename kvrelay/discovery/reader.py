"""How a gateway follows the fleet in the registry."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

import grpc

from kvrelay.discovery.credentials import why_refused
from kvrelay.discovery.replicas import Replicas
from kvrelay.fleet.protocol import PROTOCOL_VERSION, why_foreign
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.telemetry.logs import OutageLog
from kvrelay.v1 import registry_pb2 as pb

log = logging.getLogger(__name__)

_TIMEOUT_S = 2.0
# A watch gets a message every 2 s. Pings would not find a replica whose event loop is stuck.
_MAX_SILENCE_S = 10.0
_REFUSAL_CHECK_INTERVAL_S = 5.0
# A refusal comes at once. Only a registry that is out of reach takes longer.
_REFUSAL_WAIT_S = 1.0


class RegistryReader:
    """A gateway's calls to the registry: it watches the workers, and lists the handoffs."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        # False until the first list has come, and while the watch is broken.
        self.is_watching = False
        self._has_list = False
        self._outage = OutageLog(log)
        self._refusal_check: asyncio.Future[str | None] | None = None
        self._refusal_checked_s = -math.inf

    async def watch(self, apply: Callable[[pb.WatchWorkersResponse], None]) -> None:
        """Calls `apply` with each change to the fleet. It retries across the replicas forever."""
        while True:
            try:
                await self._follow(apply)
            except grpc.aio.AioRpcError as error:
                self._warn(rpc.cause_of(error))
            except TimeoutError:
                self._warn("it has fallen silent")
            self._replicas.try_next()
            await asyncio.sleep(0.2)

    async def _follow(self, apply: Callable[[pb.WatchWorkersResponse], None]) -> None:
        request = pb.WatchWorkersRequest(protocol_version=PROTOCOL_VERSION)
        call = self._replicas.stub.WatchWorkers(request)
        try:
            async with asyncio.timeout(_MAX_SILENCE_S) as silence:
                async for change in call:
                    if why := why_foreign("it", change.protocol_version):
                        self._warn(why)
                        return
                    silence.reschedule(asyncio.get_running_loop().time() + _MAX_SILENCE_S)
                    if change.snapshot:
                        self._outage.worked(f"watching the registry at {self._replicas.address}")
                    if not self._has_list:
                        # A replica whose store is down sends its stale records apart. They are
                        # better than no list at all.
                        change.members.extend(change.unheard)
                    self._has_list = True
                    self.is_watching = True
                    apply(change)
        finally:
            self.is_watching = False
            call.cancel()

    def _warn(self, cause: str) -> None:
        self._outage.failed(f"cannot watch the registry at {self._replicas.address}", cause)

    async def handoffs(self) -> pb.ListHandoffsResponse | None:
        """Returns as many live handoffs as the registry lists, or None if it is down."""
        try:
            response = await self._replicas.stub.ListHandoffs(
                pb.ListHandoffsRequest(), timeout=_TIMEOUT_S
            )
        except grpc.aio.AioRpcError:
            return None
        return response

    async def refusal(self, network: Network) -> str | None:
        """Why the registry refuses these credentials. None if it does not, or does not answer.

        Finding out blocks a thread, so callers share one check, and its result for a few seconds.
        """
        check = self._refusal_check
        is_old = time.monotonic() - self._refusal_checked_s > _REFUSAL_CHECK_INTERVAL_S
        if not check or (is_old and check.done()):
            loop = asyncio.get_running_loop()
            check = loop.run_in_executor(None, why_refused, self._replicas.address, network)
            self._refusal_check = check
            self._refusal_checked_s = time.monotonic()
        await asyncio.wait([check], timeout=_REFUSAL_WAIT_S)
        return check.result() if check.done() else None
