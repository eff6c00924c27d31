"""The TCP connection beside each link, whose end tells the source to unlink. See datadist.proto."""

import contextlib
import socket
from collections.abc import Callable

from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.v1.datadist_pb2 import Hello
from kvrelay_worker.transports.base import TransportFailed, TransportSilent, Unusable
from kvrelay_worker.transports.connection import Connection, FrameError

_TIMEOUT_S = 5.0
# Finds, within a minute, a host that has vanished without closing its connections.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


def serve(
    accepted: socket.socket,
    cluster_id: int,
    npu: str,
    unlink: Callable[[int], object],
    network: Network,
) -> None:
    """The source's end: greets a reader, waits until the reader leaves, and unlinks it."""
    connection = Connection.accept(accepted, network.tls, _TIMEOUT_S)
    reader = connection.receive_frame(Hello)
    if not network.accepts(reader.proof, b"%d %d" % (reader.cluster_id, cluster_id)):
        connection.send_frame(Hello())
        raise FrameError("the peer showed no proof of the cluster token")
    connection.send_frame(Hello(cluster_id=cluster_id, npu=npu))
    connection.set_timeouts(send_s=0, receive_s=0)
    accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        accepted.setsockopt(socket.IPPROTO_TCP, option, value)
    try:
        accepted.recv(1)
    finally:
        unlink(reader.cluster_id)


def announce(
    address: Address, cluster_id: int, npu: str, peer_cluster_id: int, network: Network
) -> socket.socket:
    """The reader's end: connects, and raises PullError unless `peer_cluster_id` answers."""
    try:
        with contextlib.ExitStack() as unless_done:
            connection = Connection.dial(address, network.tls, _TIMEOUT_S)
            unless_done.callback(connection.close)
            proof = network.proof(b"%d %d" % (cluster_id, peer_cluster_id))
            connection.send_frame(Hello(cluster_id=cluster_id, proof=proof))
            source = connection.receive_frame(Hello)
            if source.cluster_id != peer_cluster_id:
                cause = f"another worker is at {address} now, or the cluster tokens differ"
                raise TransportFailed(cause)
            if npu and source.npu == npu:
                raise Unusable("it is on the same NPU, which llm_datadist cannot link to itself")
            unless_done.pop_all()
    except OSError as error:
        is_timeout = isinstance(error, TimeoutError | BlockingIOError)
        kind = TransportSilent if is_timeout else TransportFailed
        raise kind(f"{address}: {error}") from None
    return connection.socket


def withdraw(connection: socket.socket) -> None:
    """Hangs up, and waits for the source to unlink, so that it cannot remove a later link."""
    with connection, contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
