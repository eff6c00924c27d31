"""Carries the messages of a worker's requests, on a connection that its event loop reads itself.

A gRPC message wakes four threads at each end, which costs more than a token's own handling. So a
gRPC call only offers a pipe, and then stays open beside it. The call checks the caller's token,
and its pings find a peer that has frozen. Whichever of the two ends first ends the other.
"""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar, cast

import grpc
from google.protobuf.message import Message

from kvrelay.net import rpc
from kvrelay.net.addresses import Address, listen
from kvrelay.net.network import Network
from kvrelay.net.tls import ssl_context
from kvrelay.serving_api.limits import MAX_MESSAGE_BYTES
from kvrelay.v1.worker_pb2 import PipeOffer

Received = TypeVar("Received", bound=Message)

_SIZE = struct.Struct("!I")
_TICKET_BYTES = 16
# About the most that is written at once. TLS would keep a buffer of its largest write for good.
_PIECE_BYTES = 128 << 10


class Pipe(asyncio.Protocol, Generic[Received]):
    """One end of a connection on which each protobuf message follows its size.

    It works by callbacks, since waking a task to read or to write costs more than a token does.
    """

    def __init__(
        self,
        received: type[Received],
        on_connected: Callable[["Pipe[Received]"], object] | None = None,
    ) -> None:
        # Whether the peer has yet to read so much that a writer should wait for `on_caught_up`.
        self.is_behind = False
        self.on_caught_up: Callable[[], None] | None = None
        self._parse = received.FromString
        self._on_connected = on_connected
        self._take: Callable[[Received], object] | None = None
        self._unread = bytearray()
        self._unsent: deque[bytes | memoryview] = deque()
        self._ended = asyncio.Event()
        self._error: Exception | None = None

    async def read(self, take: Callable[[Received], object]) -> None:
        """Calls `take` with each of the peer's messages, until the connection ends in any way.

        An error of `take` ends the connection, and is raised here.
        """
        self._take = take
        try:
            self.data_received(b"")
            await self._ended.wait()
        finally:
            self._take = None
        if self._error:
            raise self._error

    def write(self, message: Message) -> None:
        """Sends a message, or keeps it while the peer is behind. Only `read` hears of a loss."""
        data = message.SerializeToString()
        self._unsent.append(_SIZE.pack(len(data)) + data[:_PIECE_BYTES])
        if len(data) > _PIECE_BYTES:
            rest = memoryview(data)
            starts = range(_PIECE_BYTES, len(data), _PIECE_BYTES)
            self._unsent += (rest[start : start + _PIECE_BYTES] for start in starts)
        self._send()

    def close(self, error: Exception | None = None) -> None:
        """Ends the connection. `read` raises any `error`."""
        self._error = self._error or error
        self._take = None
        self._transport.abort()  # Its `close` would wait for a frozen peer to read.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._on_connected:
            self._on_connected(self)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        try:
            while len(unread) >= _SIZE.size and self._take:
                (size,) = _SIZE.unpack_from(unread)
                end = _SIZE.size + size
                if size > MAX_MESSAGE_BYTES:
                    self.close()
                if len(unread) < end:
                    return
                message = self._parse(memoryview(unread)[_SIZE.size : end])  # type: ignore[arg-type]
                del unread[:end]
                self._take(message)
        except Exception as error:
            self.close(error)

    def eof_received(self) -> None:
        self._ended.set()  # The transport would first wait for the peer to read.

    def connection_lost(self, exc: Exception | None) -> None:
        self._unsent.clear()
        self._ended.set()

    def pause_writing(self) -> None:
        self.is_behind = True

    def resume_writing(self) -> None:
        self.is_behind = False
        self._send()
        if self.on_caught_up and not self.is_behind:
            self.on_caught_up()

    def _send(self) -> None:
        while self._unsent and not self.is_behind:
            piece = self._unsent.popleft()
            if not self._transport.is_closing():
                self._transport.write(piece)


class NoPipe(Exception):
    """A worker offered no pipe, or could not be reached at the port that it offered."""

    def __init__(self, cause: str, refusal: grpc.StatusCode | None = None) -> None:
        super().__init__(cause)
        # How the call ended. None: the call was taken, and the worker's request port is at fault.
        self.refusal = refusal


@contextlib.asynccontextmanager
async def dial(
    call: Any, endpoint: str, network: Network, received: type[Received]
) -> AsyncIterator[Pipe[Received]]:
    """Connects the pipe that a call to `endpoint` offers. Raises NoPipe. It ends the call."""
    try:
        address, ticket = await _read_offer(call, endpoint)
        transport, pipe = await _connect(address, network, received)
        transport.write(ticket)
        with contextlib.closing(pipe):
            call.add_done_callback(lambda _: pipe.close())
            yield pipe
    finally:
        call.cancel()


async def _read_offer(call: Any, endpoint: str) -> tuple[Address, bytes]:
    try:
        offer: PipeOffer = (await call.read()).offer
    except grpc.aio.AioRpcError as error:
        raise NoPipe(rpc.cause_of(error), error.code()) from None
    return Address(Address.parse(endpoint).host, offer.port), offer.ticket


async def _connect(
    address: Address, network: Network, received: type[Received]
) -> tuple[asyncio.Transport, Pipe[Received]]:
    tls = network.tls
    try:
        async with asyncio.timeout(network.peer_timeout_s):
            return await asyncio.get_running_loop().create_connection(
                lambda: Pipe(received),
                *address,
                ssl=ssl_context(tls, is_server=False) if tls else None,
                server_hostname=(tls.server_name or address.host) if tls else None,
            )
    except OSError as error:
        cause = str(error) or "no answer"
        raise NoPipe(f"its --request-port, {address}, cannot be reached: {cause}") from None


class _Newcomer(asyncio.Protocol):
    """A connection to a request port, until its ticket names the pipe that takes it over."""

    def __init__(self, offered: dict[bytes, Pipe[Any]], timeout_s: float) -> None:
        self._offered = offered
        self._timeout_s = timeout_s
        self._data = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = asyncio.get_running_loop()
        self._deadline = loop.call_later(self._timeout_s, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self._data += data
        if len(self._data) < _TICKET_BYTES:
            return
        self._deadline.cancel()
        if pipe := self._offered.pop(self._data[:_TICKET_BYTES], None):
            self._transport.set_protocol(pipe)
            pipe.connection_made(self._transport)
            pipe.data_received(self._data[_TICKET_BYTES:])
        else:
            self._transport.abort()


class PipeServer:
    """A worker's request port. It takes only the connections that a call has offered."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._port = 0
        # By ticket: the pipes that wait for their caller to connect.
        self._offered: dict[bytes, Pipe[Any]] = {}

    @contextlib.asynccontextmanager
    async def listening(self, address: Address) -> AsyncIterator[None]:
        """Raises SetupError if the port is busy."""
        tls = self._network.tls
        timeout_s = self._network.peer_timeout_s
        listener = listen(address)
        # Each connection inherits the listener's options. asyncio sets this one only for its own.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _end_if_unanswered(listener, timeout_s)
        self._port = listener.getsockname()[1]
        server = await asyncio.get_running_loop().create_server(
            lambda: _Newcomer(self._offered, timeout_s),
            sock=listener,
            backlog=socket.SOMAXCONN,
            ssl=ssl_context(tls, is_server=True) if tls else None,
            ssl_handshake_timeout=timeout_s if tls else None,
        )
        with contextlib.closing(server):
            yield

    @contextlib.asynccontextmanager
    async def offer(
        self, context: rpc.Context, response: Callable[..., Message], received: type[Received]
    ) -> AsyncIterator[Pipe[Received]]:
        """Offers a pipe in a call's `response`, and waits for it. The call's end cancels this."""
        ticket = secrets.token_bytes(_TICKET_BYTES)
        connected = asyncio.Event()
        pipe = self._offered[ticket] = Pipe(received, lambda _: connected.set())
        try:
            await context.write(response(offer=PipeOffer(port=self._port, ticket=ticket)))
            await connected.wait()
            yield pipe
        finally:
            self._offered.pop(ticket, None)
            if connected.is_set():
                pipe.close()


def _end_if_unanswered(listener: socket.socket, timeout_s: float) -> None:
    """Has the kernel end a pipe whose packets are lost, though its call's pings get through."""
    interval_s = max(1, round(timeout_s / 4))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval_s)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval_s)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(timeout_s * 1000))
