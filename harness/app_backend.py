"""A worker's real WorkerService, with a small ASGI application in the engine's place."""

import contextlib

from kvrelay.net import rpc
from kvrelay.net.addresses import LOOPBACK, Address
from kvrelay.v1 import fleet_pb2, worker_pb2
from kvrelay.v1.worker_pb2_grpc import add_WorkerServiceServicer_to_server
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
async def serving(service, network=rpc.OPEN):
    """Serves a WorkerService. Yields the server and its endpoint."""
    server = rpc.Server(
        worker_pb2.DESCRIPTOR, add_WorkerServiceServicer_to_server, service, network
    )
    try:
        yield server, str(await server.start(Address(LOOPBACK, 0)))
    finally:
        await server.stop()


def serving_app(app, max_requests, network=rpc.OPEN):
    return serving(WorkerService(AppBackend(app, max_requests), network.peer_timeout_s), network)
