"""The TCP connection beside each link, whose end tells the other rank to unlink.

datadist.proto describes its frames.
"""

import contextlib
import socket
import threading
from collections.abc import Callable

from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.v1.datadist_pb2 import Hello
from kvrelay_worker.transports.base import TransportFailed, TransportSilent, Unusable
from kvrelay_worker.transports.connection import Connection, FrameError

TIMEOUT_S = 5.0
# Finds, within a minute, a host that has vanished without closing its connections.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}
_LINKED = b"\1"


class Presence:
    """One end of the connection, and what it has heard of the other."""

    def __init__(self, connection: Connection, has_dialed: bool) -> None:
        self.has_dialed = has_dialed
        # Set once the other rank has linked, or has hung up.
        self.has_news = threading.Event()
        self.has_ended = threading.Event()
        self._socket = connection.socket
        connection.set_timeouts(send_s=TIMEOUT_S, receive_s=0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def listen(self) -> None:
        """Returns when the other rank has hung up."""
        with contextlib.suppress(OSError):
            while self._socket.recv(1):
                self.has_news.set()
        self.has_ended.set()
        self.has_news.set()

    def say_linked(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(_LINKED)

    def hang_up(self) -> None:
        """Waits for the other rank to unlink too, so that it cannot remove a later link."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self.has_ended.wait(TIMEOUT_S)
            self._socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._socket.close()


def answer(
    accepted: socket.socket, ours: Hello, network: Network, admit: Callable[[int, Presence], bool]
) -> Presence | None:
    """Greets a rank that dials. Returns the connection, if `admit` takes it for that cluster id."""
    connection = Connection.accept(accepted, network.tls, TIMEOUT_S)
    theirs = connection.receive_frame(Hello)
    if not network.accepts(theirs.proof, b"%d %d" % (theirs.cluster_id, ours.cluster_id)):
        connection.send_frame(Hello())
        raise FrameError("the peer showed no proof of the cluster token")
    presence = Presence(connection, has_dialed=False)
    is_admitted = admit(theirs.cluster_id, presence)
    with contextlib.suppress(OSError):  # `listen` will notice.
        reply = Hello(cluster_id=ours.cluster_id, npu=ours.npu, is_busy=not is_admitted)
        connection.send_frame(reply)
    return presence if is_admitted else None


def dial(address: Address, ours: Hello, their_cluster_id: int, network: Network) -> Presence | None:
    """None if the rank there has a connection with this one, or is making one. Raises PullError."""
    try:
        with contextlib.ExitStack() as unless_done:
            connection = Connection.dial(address, network.tls, TIMEOUT_S)
            unless_done.callback(connection.close)
            proof = network.proof(b"%d %d" % (ours.cluster_id, their_cluster_id))
            connection.send_frame(Hello(cluster_id=ours.cluster_id, proof=proof))
            theirs = connection.receive_frame(Hello)
            if theirs.cluster_id != their_cluster_id:
                cause = f"another worker is at {address} now, or the cluster tokens differ"
                raise TransportFailed(cause)
            if ours.npu and theirs.npu == ours.npu:
                raise Unusable("it is on the same NPU, which llm_datadist cannot link to itself")
            if theirs.is_busy:
                return None
            presence = Presence(connection, has_dialed=True)
            unless_done.pop_all()
    except OSError as error:
        is_timeout = isinstance(error, TimeoutError | BlockingIOError)
        kind = TransportSilent if is_timeout else TransportFailed
        raise kind(f"{address}: {error}") from None
    return presence
