"""A claimant's calls to the owners of its pins. They run on the network thread."""

import asyncio
from typing import Any

import grpc

from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks
from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay.v1.owner_pb2 import ReleasePinRequest, RenewPinRequest
from kvrelay.v1.owner_pb2_grpc import OwnerServiceStub

_TIMEOUT_S = 5.0
_CHANNEL_LIFE_S = 60.0


class OwnerCalls:
    """Renews and releases pins. If a call is lost, the pin's lease ends it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        # By the owner's incarnation. Behind a proxy, each pull makes a call.
        self._stubs: dict[str, Any] = {}
        self._tasks = Tasks()

    async def aclose(self) -> None:
        await self._tasks.cancel()

    async def renew(self, handoff: Handoff) -> grpc.StatusCode:
        request = RenewPinRequest(handoff_id=handoff.id, secret=handoff.secret)
        return await _code_of(self._stub(handoff).RenewPin(request, timeout=_TIMEOUT_S))

    async def release(self, handoff: Handoff, was_pulled: bool) -> None:
        request = ReleasePinRequest(
            handoff_id=handoff.id, secret=handoff.secret, was_pulled=was_pulled
        )
        await _code_of(self._stub(handoff).ReleasePin(request, timeout=_TIMEOUT_S))

    def _stub(self, handoff: Handoff) -> Any:
        incarnation = handoff.owner.incarnation
        if incarnation not in self._stubs:
            channel = rpc.channel(handoff.owner_endpoint, self._network)
            self._stubs[incarnation] = OwnerServiceStub(channel)
            self._tasks.spawn(self._close_later(incarnation, channel))
        return self._stubs[incarnation]

    async def _close_later(self, incarnation: str, channel: grpc.aio.Channel) -> None:
        async with channel:
            await asyncio.sleep(_CHANNEL_LIFE_S)
            del self._stubs[incarnation]
            await asyncio.sleep(_TIMEOUT_S)  # For the calls that it still has.


async def _code_of(call: Any) -> grpc.StatusCode:
    try:
        await call
    except grpc.aio.AioRpcError as error:
        return error.code()
    return grpc.StatusCode.OK
