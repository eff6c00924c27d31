"""Wires one gateway together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import uvicorn

from kvrelay import rpc
from kvrelay.addresses import Address, listen
from kvrelay.v1 import gateway_pb2
from kvrelay.v1.gateway_pb2_grpc import add_GatewayServiceServicer_to_server
from kvrelay_gateway.grpc_api import GrpcApi
from kvrelay_gateway.http_api import HttpApi
from kvrelay_gateway.metrics import Metrics
from kvrelay_gateway.registry import RegistryReader
from kvrelay_gateway.router import Router

# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 650


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles signals, for both servers.


@dataclass(frozen=True)
class Gateway:
    http_address: Address
    grpc_address: Address
    router: Router
    reader: RegistryReader

    async def run(self) -> None:
        await self.reader.watch(self.router.apply)


@contextlib.asynccontextmanager
async def open_gateway(
    registry: Address, host: str, port: int, grpc_port: int, drain_s: int
) -> AsyncIterator[Gateway]:
    """Starts listening. The caller awaits `run`. At the end, requests get `drain_s` to finish."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listen(Address(host, port)))
        channel = await stack.enter_async_context(rpc.channel(str(registry)))
        router, reader = Router(), RegistryReader(channel, str(registry))
        metrics = Metrics(router.fleet)
        stack.push_async_callback(router.close)

        service = GrpcApi(router, metrics)
        grpc_server = rpc.Server(
            gateway_pb2.DESCRIPTOR, add_GatewayServiceServicer_to_server, service
        )
        grpc_address = await grpc_server.start(Address(host, grpc_port))
        http_server = _http_server(HttpApi(router, reader, metrics), drain_s)
        http_address = Address(host, listener.getsockname()[1])
        serving = asyncio.create_task(http_server.serve([listener]))
        try:
            yield Gateway(http_address, grpc_address, router, reader)
        finally:
            http_server.should_exit = True
            await asyncio.gather(serving, grpc_server.stop(drain_s))


def _http_server(app: HttpApi, drain_s: int) -> _HttpServer:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level=logging.WARNING,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=drain_s,
    )
    return _HttpServer(config)
