"""Makes all of kvrelay's gRPC servers and channels, with their tokens, TLS and keepalives."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, cast

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address, holding_ipv6, reserve_ports
from kvrelay.net.network import Network
from kvrelay.serving_api.limits import MAX_MESSAGE_BYTES

Context = grpc.aio.ServicerContext[Any, Any]
Options = list[tuple[str, Any]]

# No token and no TLS.
OPEN = Network()
# The health service that says whether a restart is needed, and not whether to send requests.
LIVENESS = "liveness"

# The last three are what a caller without TLS gets from a server with it.
_FAILED_HANDSHAKE = re.compile("handshake|SSL|socket closed|reset by peer|end of", re.IGNORECASE)
# For calls that have arrived and wait for Python. By default gRPC cancels some beyond 1,000, and
# any after 30 s, before the service could give its own answer.
_MAX_PENDING_CALLS = 1 << 20
_MAX_PENDING_S = 600
# What a call may have on its way. gRPC's own tuning starts from the same.
_WINDOW_BYTES = 4 << 20
_BIND_TRIES = 3


def _common_options(network: Network, ping_interval_s: float | None = None) -> Options:
    timeout_ms = round(network.peer_timeout_s * 1000)
    interval_ms = round(ping_interval_s * 1000) if ping_interval_s else timeout_ms // 4
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # Pings find a peer that has frozen, or vanished without closing its socket. gRPC's own
        # threads answer them, so a peer that is only busy is not taken for dead.
        ("grpc.keepalive_time_ms", interval_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms * 3 // 4),
        ("grpc.http2.ping_timeout_ms", timeout_ms * 3 // 4),
        ("grpc.http2.max_pings_without_data", 0),
        # To tune its window, gRPC would answer a quiet connection's every message with a ping.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.http2.max_frame_size", _WINDOW_BYTES),
    ]


def _server_options(network: Network) -> Options:
    return [
        *_common_options(network),
        # Otherwise two servers share a busy port, and each gets half of the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
        ("grpc.server_max_unrequested_time_in_server", _MAX_PENDING_S),
        ("grpc.keepalive_permit_without_calls", 1),
        # A server that was frozen gets its clients' pings all at once, and must not hang up.
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _channel_options(network: Network, ping_interval_s: float | None) -> Options:
    name = network.tls and network.tls.server_name
    return [
        *_common_options(network, ping_interval_s),
        *([("grpc.ssl_target_name_override", name)] if name else []),
        # Calls within a fleet must not follow the host's http_proxy.
        ("grpc.enable_http_proxy", 0),
        # A channel to a restarted peer must not inherit the back-off of the earlier channel.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # By default, a name that has moved is not looked up again for 30 s.
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        # Despite its name, this bounds one attempt to connect.
        ("grpc.min_reconnect_backoff_ms", round(network.peer_timeout_s * 500)),
    ]


def channel(target: str, network: Network = OPEN) -> grpc.aio.Channel:
    """Opens an asyncio channel, with the network's TLS, token and keepalives."""
    return cast(grpc.aio.Channel, _open(grpc.aio, target, network))


def blocking_channel(
    target: str, network: Network = OPEN, ping_interval_s: float | None = None
) -> grpc.Channel:
    """Opens a channel as `channel` does, for callers with no event loop.

    By default it pings more often than a server that is not kvrelay's may allow.
    """
    return cast(grpc.Channel, _open(grpc, target, network, ping_interval_s))


def _open(api: Any, target: str, network: Network, ping_interval_s: float | None = None) -> Any:
    options = _channel_options(network, ping_interval_s)
    if tls := network.tls:
        credentials = grpc.ssl_channel_credentials(tls.ca, tls.key or None, tls.cert or None)
        opened = api.secure_channel(target, credentials, options)
    else:
        opened = api.insecure_channel(target, options)
    # The token is added by wrapping: call credentials need TLS, and interceptors add a task a call.
    if network.needs_bearer:
        metadata = (("authorization", f"Bearer {network.tokens[0]}"),)
        for kind in "unary_unary", "unary_stream", "stream_stream":
            setattr(opened, kind, _with_metadata(getattr(opened, kind), metadata))
    return opened


def _with_metadata(make_method: Callable[..., Any], metadata: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: _Method(make_method(*args, **kwargs), metadata)


class _Method:
    """A stub's method that adds the same metadata to every call."""

    def __init__(self, method: Any, metadata: object) -> None:
        self._method = method
        self._metadata = metadata

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, metadata=self._metadata, **kwargs)

    def future(self, *args: Any, **kwargs: Any) -> Any:
        return self._method.future(*args, metadata=self._metadata, **kwargs)


def is_failed_handshake(error: Any) -> bool:
    details = str(error.details())
    return details.startswith("failed to connect") and bool(_FAILED_HANDSHAKE.search(details))


def cause_of(error: Any) -> str:
    """Why a call to a service of the fleet failed, with the likely cause of a failed handshake."""
    details = str(error.details() or error.code().name)
    if is_failed_handshake(error):
        return (
            f"the connection was not accepted, as when the cluster tokens or TLS differ: {details}"
        )
    return details


class _Guard(grpc.aio.ServerInterceptor):
    """Refuses a call with no valid token, before parsing it. Health checks need no token."""

    def __init__(self, network: Network, secret_name: str) -> None:
        async def refuse(requests: object, context: Context) -> None:
            message = f"the {secret_name} is missing or wrong"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

        self._network = network
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(refuse)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        shown = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_probe = handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/")
        if is_probe or self._network.admits(shown.encode(errors="replace")):
            return await continuation(handler_call_details)
        return self._refusal


class Server:
    """Serves one proto file's service, with standard health checking and reflection."""

    def __init__(
        self,
        proto: FileDescriptor,
        add_servicer: Callable[[Any, Any], None],
        servicer: object,
        network: Network = OPEN,
        secret_name: str = "cluster token",
        more_options: Iterable[tuple[str, Any]] = (),
    ) -> None:
        guards = [_Guard(network, secret_name)] if network.needs_bearer else []
        options = [*_server_options(network), *more_options]
        self._server = grpc.aio.server(options=options, interceptors=guards)
        self._network = network
        self._services = [service.full_name for service in proto.services_by_name.values()]
        self._health = health.aio.HealthServicer()
        add_servicer(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self, address: Address, is_ready: bool = True) -> Address:
        """Starts serving, and returns the address with port 0 replaced.

        Raises SetupError if the port is busy.
        """
        address = self._reserve_and_bind(address)
        await self.set_health(is_ready)
        await self._server.start()
        return address

    def _reserve_and_bind(self, wanted: Address, tries: int = _BIND_TRIES) -> Address:
        # gRPC's own error does not say why a bind failed.
        address = Address(wanted.host, *reserve_ports(*wanted))
        try:
            with holding_ipv6(address):
                self._bind(address)
        except RuntimeError:  # Another socket may have taken the port since it was found free.
            if tries == 1:
                raise
            return self._reserve_and_bind(wanted, tries - 1)
        return address

    def _bind(self, address: Address) -> None:
        if not (tls := self._network.tls):
            self._server.add_insecure_port(str(address))
        elif tls.cert:
            ca = tls.ca if tls.mutual else None
            credentials = grpc.ssl_server_credentials([(tls.key, tls.cert)], ca, tls.mutual)
            self._server.add_secure_port(str(address), credentials)
        else:
            raise SetupError("to serve TLS, give --cluster-tls-cert and --cluster-tls-key too")

    async def set_health(self, is_ready: bool, is_alive: bool = True) -> None:
        statuses = health_pb2.HealthCheckResponse
        verdicts = dict.fromkeys(["", *self._services], is_ready) | {LIVENESS: is_alive}
        for service, passes in verdicts.items():
            await self._health.set(service, statuses.SERVING if passes else statuses.NOT_SERVING)

    async def stop(self, grace_s: float = 0) -> None:
        await self._server.stop(grace_s)
