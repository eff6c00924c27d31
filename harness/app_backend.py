"""A worker's real WorkerService, with a small ASGI application in the engine's place."""

import contextlib

from harness.meddler import MEDDLER_HOST, Meddler
from harness.processes import free_port
from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1 import fleet_pb2
from kvrelay_worker.frontend.request import asgi
from kvrelay_worker.frontend.service import WorkerService
from kvrelay_worker.frontend.worker_status import FrontEndStatus


class AppBackend:
    """The application finds its RelayedRequest in its scope, and sets its own vital signs."""

    sees_tokens, keys = False, rpc.OPEN

    def __init__(self, app, max_requests):
        self._app = app
        self.status = app.status = FrontEndStatus(fleet_pb2.ROLE_DECODE, max_requests)
        app.is_dead, app.silent_s = False, 0

    async def answer(self, request):
        await asgi.play(lambda scope, *io: self._app(scope | {"relayed": request}, *io), request)

    async def change_adapter(self, name, change):
        await self._app.change_adapter(name, change)

    def member(self):
        return fleet_pb2.Member()

    def is_dead(self):
        return self._app.is_dead

    def silent_s(self):
        return self._app.silent_s


@contextlib.asynccontextmanager
async def serving(backend, network=rpc.OPEN, request_port=0):
    """Serves a backend's WorkerService. Yields the server and its endpoint."""
    service = WorkerService(backend, network)
    async with service.serving(Address(LOOPBACK, 0), request_port) as (server, address):
        await server.set_health(is_ready=True)
        yield server, str(address)


def serving_app(app, max_requests, network=rpc.OPEN):
    return serving(AppBackend(app, max_requests), network)


@contextlib.asynccontextmanager
async def serving_meddled(backend, network=rpc.OPEN):
    """Yields the meddlers before its gRPC port and its request port, and its endpoint."""
    request_port = free_port()
    async with serving(backend, network, request_port) as (_, endpoint):
        grpc_port = Address.parse(endpoint).port
        with (
            contextlib.closing(Meddler(grpc_port)) as calls,
            contextlib.closing(Meddler(request_port)) as requests,
        ):
            yield calls, requests, f"{MEDDLER_HOST}:{grpc_port}"
