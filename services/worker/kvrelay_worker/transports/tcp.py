"""The `tcp` transport: bytes go from one paged cache to the other with no copy in between."""

import contextlib
import functools
import socket
from collections.abc import Callable

from kvrelay.addresses import Address
from kvrelay.errors import SetupError
from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.cache import Cache
from kvrelay_worker.plan import Plan, from_tables, to_tables
from kvrelay_worker.transports.base import PullError, RankSettings, Registration
from kvrelay_worker.transports.frames import receive_frame, send_frame
from kvrelay_worker.transports.grants import Grants, Refused
from kvrelay_worker.transports.server import ThreadedServer, interrupt
from kvrelay_worker.transports.vectored import receive_spans, send_spans, set_timeouts

# The server closes a connection that asks for nothing; the link then opens another.
_IDLE_TIMEOUT_S = 300.0


class TcpTransport:
    def __init__(self, settings: RankSettings) -> None:
        self._settings = settings
        self._server: ThreadedServer | None = None

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        if cache.device_type != "cpu":
            raise SetupError(f"the tcp transport cannot move KV in {cache.device_type} memory")
        self._cache, settings = cache, self._settings
        if grants is None:
            return Registration()
        serve = functools.partial(self._serve, grants)
        self._server = ThreadedServer(Address(settings.host, settings.port), serve)
        address = str(Address(settings.advertise_host, self._server.port))
        return Registration(DataEndpoint(rank=settings.rank, transport="tcp", address=address))

    def fence(self) -> Callable[[], None]:
        return lambda: None  # A CPU's work is done when its call returns.

    def connect(self, peer: DataEndpoint) -> "_Link":
        return _Link(Address.parse(peer.address), self._cache, self._settings.pull_timeout_s)

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _serve(self, grants: Grants, connection: socket.socket) -> None:
        stall_s = self._settings.pull_timeout_s
        set_timeouts(connection, send_s=stall_s, receive_s=stall_s)
        try:
            while True:
                self._send_blocks(grants, connection, receive_frame(connection, pb.ReadRequest))
                # Only a peer that has shown a secret may keep its connection.
                set_timeouts(connection, send_s=stall_s, receive_s=_IDLE_TIMEOUT_S)
        except Refused:
            send_frame(connection, pb.ReadResponse(status=pb.READ_STATUS_REFUSED))

    def _send_blocks(
        self, grants: Grants, connection: socket.socket, request: pb.ReadRequest
    ) -> None:
        blocks = from_tables(request.blocks)
        with grants.reading(
            request.handoff_id, request.secret, blocks, lambda: interrupt(connection)
        ):
            spans = self._cache.spans(blocks)
            size_bytes = int(spans[:, 1].sum())
            send_frame(connection, pb.ReadResponse(status=pb.READ_STATUS_OK, size_bytes=size_bytes))
            send_spans(connection, spans)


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
