"""A service's way to the registry, through whichever replica answers."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import grpc

from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

if TYPE_CHECKING:
    from kvrelay.v1.registry_pb2_grpc import RegistryServiceAsyncStub

REGISTRY_TIMEOUT_S = 2.0
_REDIAL_INTERVAL_S = 1.0


class _Replica:
    """Stands in for a stub, so that a caller may keep it while its channel is replaced."""

    def __init__(self, address: Address, network: Network) -> None:
        self.address = address
        self._network = network
        self._closing = Tasks()
        self._dial()

    def __getattr__(self, method: str) -> Any:
        return getattr(self._stub, method)

    def _dial(self) -> None:
        self._channel = rpc.channel(str(self.address), self._network)
        self._stub = RegistryServiceStub(self._channel)
        self._dialled_at = time.monotonic()

    def redial(self) -> None:
        """Takes a new channel, which looks the name up again and may reach another replica.

        The old one would stay with a server that only refuses calls, and would wait ever longer
        between lookups of a name that has no address.
        """
        is_connecting = self._channel.get_state() is grpc.ChannelConnectivity.CONNECTING
        if not is_connecting and time.monotonic() - self._dialled_at >= _REDIAL_INTERVAL_S:
            # Calls in flight reach their own deadline first.
            self._closing.spawn(self._channel.close(grace=2 * REGISTRY_TIMEOUT_S))
            self._dial()

    async def aclose(self) -> None:
        await self._closing.cancel()
        await self._channel.close()


class Replicas:
    """The registry's replicas, used one at a time. `address` and `stub` are the current one's."""

    def __init__(self, replicas: list[_Replica]) -> None:
        self._replicas = replicas

    @property
    def address(self) -> Address:
        return self._replicas[0].address

    @property
    def stub(self) -> "RegistryServiceAsyncStub":
        return cast("RegistryServiceAsyncStub", self._replicas[0])

    def try_next(self) -> None:
        """Fails over to the next replica.

        Only one task in a process calls this, so that a failure skips only one replica.
        """
        failed = self._replicas.pop(0)
        self._replicas.append(failed)
        failed.redial()


@contextlib.asynccontextmanager
async def open_replicas(addresses: Sequence[Address], network: Network) -> AsyncIterator[Replicas]:
    async with contextlib.AsyncExitStack() as stack:
        replicas = [contextlib.aclosing(_Replica(address, network)) for address in addresses]
        yield Replicas([await stack.enter_async_context(replica) for replica in replicas])
