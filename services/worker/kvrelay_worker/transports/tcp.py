"""The `tcp` transport: bytes go from one paged cache to the other with no copy in between."""

import contextlib
import logging
import socket
import threading

from kvrelay.addresses import Address, listen
from kvrelay.errors import SetupError
from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.cache import Cache
from kvrelay_worker.plan import Plan, from_tables, to_tables
from kvrelay_worker.transports.base import Listen, PullError
from kvrelay_worker.transports.frames import FrameError, receive_frame, send_frame
from kvrelay_worker.transports.grants import Grants, Refused
from kvrelay_worker.transports.vectored import receive_spans, send_spans, set_timeouts

log = logging.getLogger(__name__)

# How long either side waits for the other to make any progress.
STALL_TIMEOUT_S = 10.0
# The server closes a connection that asks for nothing; the link then opens another.
_IDLE_TIMEOUT_S = 300.0
# Each costs a thread. One more is closed at once, and its pull fails.
_MAX_CONNECTIONS = 1024


class TcpTransport:
    def __init__(self, where: Listen, stall_timeout_s: float = STALL_TIMEOUT_S) -> None:
        self._where = where
        self._stall_timeout_s = stall_timeout_s
        self._server: _Server | None = None

    def register(self, cache: Cache, grants: Grants | None) -> DataEndpoint | None:
        if cache.device_type != "cpu":
            raise SetupError(f"the tcp transport cannot move KV in {cache.device_type} memory")
        self._cache = cache
        if grants is None:
            return None
        listener = listen(Address(self._where.host, self._where.port))
        self._server = _Server(listener, cache, grants, self._stall_timeout_s)
        address = Address(self._where.advertise_host, listener.getsockname()[1])
        return DataEndpoint(rank=self._where.rank, transport="tcp", address=str(address))

    def connect(self, peer: DataEndpoint) -> "_Link":
        return _Link(Address.parse(peer.address), self._cache, self._stall_timeout_s)

    def close(self) -> None:
        if self._server:
            self._server.close()


class _Link:
    def __init__(self, peer: Address, cache: Cache, stall_timeout_s: float) -> None:
        self._peer = peer
        self._cache = cache
        self._stall_timeout_s = stall_timeout_s
        # At most one for each thread that pulls. A list's append and pop need no lock.
        self._kept: list[socket.socket] = []

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        spans = self._cache.spans(plan.destination)
        request = pb.ReadRequest(
            handoff_id=handoff_id, secret=secret, blocks=to_tables(plan.source)
        )
        try:
            connection, response = self._ask(request)
            with contextlib.ExitStack() as unless_done:
                unless_done.enter_context(connection)
                if response.status != pb.READ_STATUS_OK:
                    raise PullError(f"{self._peer} refused the read: the handoff is not live")
                if response.size_bytes != (expected := int(spans[:, 1].sum())):
                    raise PullError(f"{self._peer} has {response.size_bytes} bytes, not {expected}")
                receive_spans(connection, spans)
                unless_done.pop_all()
        except BlockingIOError:
            raise PullError(f"{self._peer} sent nothing for {self._stall_timeout_s:g} s") from None
        except OSError as error:
            raise PullError(f"{self._peer}: {error}") from None
        self._kept.append(connection)

    def close(self) -> None:
        while self._kept:
            self._kept.pop().close()

    def _ask(self, request: pb.ReadRequest) -> tuple[socket.socket, pb.ReadResponse]:
        # No connection is kept, or the peer has closed this one since its last use.
        with contextlib.suppress(IndexError, ConnectionError):
            return self._ask_on(self._kept.pop(), request)
        connection = socket.create_connection(self._peer, self._stall_timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        set_timeouts(connection, send_s=self._stall_timeout_s, receive_s=self._stall_timeout_s)
        return self._ask_on(connection, request)

    @staticmethod
    def _ask_on(
        connection: socket.socket, request: pb.ReadRequest
    ) -> tuple[socket.socket, pb.ReadResponse]:
        try:
            send_frame(connection, request)
            return connection, receive_frame(connection, pb.ReadResponse)
        except OSError:
            connection.close()
            raise


class _Server:
    def __init__(
        self, listener: socket.socket, cache: Cache, grants: Grants, stall_timeout_s: float
    ) -> None:
        self._listener = listener
        self._cache = cache
        self._grants = grants
        self._stall_timeout_s = stall_timeout_s
        self._closed = threading.Event()
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="kvrelay-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Returns once nothing reads the cache any more."""
        self._closed.set()
        _interrupt(self._listener)
        self._acceptor.join()
        self._listener.close()
        for connection, thread in self._threads.copy().items():
            _interrupt(connection)
            thread.join()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                # Running out of file descriptors must not end the server.
                if not self._closed.wait(0.1):
                    log.warning("cannot accept a connection: %s", error)
                continue
            if len(self._threads) >= _MAX_CONNECTIONS:
                connection.close()
                continue
            thread = threading.Thread(
                target=self._serve, args=(connection,), name="kvrelay-serve", daemon=True
            )
            self._threads[connection] = thread
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        stall_s = self._stall_timeout_s
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            set_timeouts(connection, send_s=stall_s, receive_s=stall_s)
            while True:
                self._send_blocks(connection, receive_frame(connection, pb.ReadRequest))
                # Only a peer that has shown a secret may keep its connection.
                set_timeouts(connection, send_s=stall_s, receive_s=_IDLE_TIMEOUT_S)
        except Refused:
            with contextlib.suppress(OSError):
                send_frame(connection, pb.ReadResponse(status=pb.READ_STATUS_REFUSED))
        except FrameError as error:
            log.warning("closing a connection: %s", error)
        except OSError:
            pass  # The peer has left or stalled; reporting that is its own job.
        finally:
            del self._threads[connection]
            connection.close()

    def _send_blocks(self, connection: socket.socket, request: pb.ReadRequest) -> None:
        blocks = from_tables(request.blocks)
        with self._grants.reading(
            request.handoff_id, request.secret, blocks, lambda: _interrupt(connection)
        ):
            spans = self._cache.spans(blocks)
            size_bytes = int(spans[:, 1].sum())
            send_frame(connection, pb.ReadResponse(status=pb.READ_STATUS_OK, size_bytes=size_bytes))
            send_spans(connection, spans)


def _interrupt(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
