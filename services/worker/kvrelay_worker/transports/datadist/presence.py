"""Both ends of the connection that datadist.proto specifies."""

import contextlib
import socket
from collections.abc import Callable

from kvrelay.addresses import Address
from kvrelay.v1.datadist_pb2 import Hello
from kvrelay_worker.transports.base import PullError
from kvrelay_worker.transports.frames import receive_frame, send_frame

_TIMEOUT_S = 5.0
# Finds, within a minute, a host that has vanished without closing its connections.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


def serve(connection: socket.socket, cluster_id: int, unlink: Callable[[int], object]) -> None:
    connection.settimeout(_TIMEOUT_S)
    reader = receive_frame(connection, Hello)
    send_frame(connection, Hello(cluster_id=cluster_id))
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    try:
        connection.recv(1)
    finally:
        unlink(reader.cluster_id)


def announce(address: Address, cluster_id: int, peer_cluster_id: int) -> socket.socket:
    """Raises PullError unless the rank that was meant is there."""
    try:
        with contextlib.ExitStack() as unless_done:
            connection = unless_done.enter_context(socket.create_connection(address, _TIMEOUT_S))
            send_frame(connection, Hello(cluster_id=cluster_id))
            if receive_frame(connection, Hello).cluster_id != peer_cluster_id:
                raise PullError(f"another worker is at {address} now")
            unless_done.pop_all()
    except OSError as error:
        raise PullError(f"{address}: {error}") from None
    return connection


def withdraw(connection: socket.socket) -> None:
    """Waits for the peer to unlink, so that it cannot remove the next link instead."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
