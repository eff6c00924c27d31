"""The one way in which kvrelay makes gRPC servers and channels."""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.addresses import Address, reserve_ports

# The largest request body that a gateway takes. A million-token prompt is about 8 MB.
MAX_BODY_BYTES = 64 << 20

_COMMON_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", 2 * MAX_BODY_BYTES),
    # Pings find a peer that has frozen, or vanished without closing its socket.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    # Otherwise two servers share a busy port, and each gets half of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
]
_CHANNEL_OPTIONS = [
    *_COMMON_OPTIONS,
    # Calls within a fleet must not follow the host's http_proxy.
    ("grpc.enable_http_proxy", 0),
    # A channel to a new incarnation must not inherit the old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, this bounds one attempt to connect.
    ("grpc.min_reconnect_backoff_ms", 5_000),
]

Context = grpc.aio.ServicerContext[Any, Any]


def channel(target: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(target, options=_CHANNEL_OPTIONS)


def blocking_channel(target: str) -> grpc.Channel:
    return grpc.insecure_channel(target, options=_CHANNEL_OPTIONS)


class Server:
    """Serves one proto file's service, with standard health checking and reflection."""

    def __init__(
        self, proto: FileDescriptor, add_servicer: Callable[[Any, Any], None], servicer: object
    ) -> None:
        self._server = grpc.aio.server(options=_SERVER_OPTIONS)
        self._services = [service.full_name for service in proto.services_by_name.values()]
        self._health = health.aio.HealthServicer()
        add_servicer(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self, address: Address) -> Address:
        """Returns the address served, with port 0 replaced. Raises SetupError if it is busy."""
        reserve_ports(*address)  # gRPC's own error does not say why a bind failed.
        port = self._server.add_insecure_port(str(address))
        await self._start()
        return Address(address.host, port)

    async def start_unix(self, path: str) -> None:
        self._server.add_insecure_port(f"unix:{path}")
        await self._start()

    async def _start(self) -> None:
        await self.set_serving(True)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in "", *self._services:
            await self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace_s: float = 0) -> None:
        await self._server.stop(grace_s)
