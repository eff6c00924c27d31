"""A service's way to the registry, through whichever replica answers."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from kvrelay import rpc
from kvrelay.addresses import Address
from kvrelay.network import Network
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub

if TYPE_CHECKING:
    from kvrelay.v1.registry_pb2_grpc import RegistryServiceAsyncStub

REGISTRY_TIMEOUT_S = 2.0


class Replicas:
    """`address` and `stub` are those of the replica that is in use."""

    def __init__(self, stubs: list[tuple[Address, "RegistryServiceAsyncStub"]]) -> None:
        self._stubs = stubs
        self.address, self.stub = stubs[0]

    def try_next(self) -> None:
        """Only one task in a process calls this, so that a failure skips only one replica."""
        self._stubs.append(self._stubs.pop(0))
        self.address, self.stub = self._stubs[0]


@contextlib.asynccontextmanager
async def open_replicas(addresses: Sequence[Address], network: Network) -> AsyncIterator[Replicas]:
    async with contextlib.AsyncExitStack() as stack:
        channels = [
            await stack.enter_async_context(rpc.channel(str(a), network)) for a in addresses
        ]
        yield Replicas(
            [(a, RegistryServiceStub(c)) for a, c in zip(addresses, channels, strict=True)]
        )
