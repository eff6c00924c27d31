"""Tells a registry that refuses this service's credentials from one that is only out of reach."""

import contextlib
import socket
import ssl
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.discovery.replicas import REGISTRY_TIMEOUT_S
from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.net.network import TOKEN_VARIABLE, Network
from kvrelay.v1.registry_pb2 import LeaveRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub


def why_refused(registry: Address, network: Network) -> str | None:
    """Why the registry will never admit these credentials. None if it does, or does not answer.

    A call cannot tell a refused handshake from a proxy with nothing behind it. So this first finds
    out whether a server is there, with no credentials at all.
    """
    is_there = _speaks_tls(registry) or _speaks_plain_grpc(registry)
    with rpc.blocking_channel(str(registry), network) as channel:
        try:
            RegistryServiceStub(channel).Leave(LeaveRequest(), timeout=REGISTRY_TIMEOUT_S)
        except grpc.RpcError as error:
            is_unknown = error.code() is grpc.StatusCode.UNAUTHENTICATED
            if is_unknown or (is_there and rpc.is_failed_handshake(error)):
                return (
                    f"the registry at {registry} refuses this service; give both the same"
                    f" {TOKEN_VARIABLE}, --cluster-tls flags and release ({error.details()})"
                )
    return None


def _speaks_tls(address: Address) -> bool:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # Nothing is sent, and nothing that comes is used.
    context.set_alpn_protocols(["h2"])
    with (
        contextlib.suppress(OSError),
        socket.create_connection(address, REGISTRY_TIMEOUT_S) as connection,
        context.wrap_socket(connection),
    ):
        return True
    return False


def _speaks_plain_grpc(address: Address) -> bool:
    with rpc.blocking_channel(str(address)) as channel, contextlib.suppress(grpc.RpcError):
        health: Any = health_pb2_grpc.HealthStub(channel)
        health.Check(health_pb2.HealthCheckRequest(), timeout=REGISTRY_TIMEOUT_S)
        return True
    return False
