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
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, Self, TypeVar

import grpc
from google.protobuf.message import Message

from kvrelay.net import rpc
from kvrelay.net.addresses import Address, listen
from kvrelay.net.network import Network
from kvrelay.net.tls import ssl_context
from kvrelay.serving_api.limits import MAX_MESSAGE_BYTES
from kvrelay.v1.worker_pb2 import PipeOffer

Received = TypeVar("Received", bound=Message)
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_SIZE = struct.Struct("!I")
_TICKET_BYTES = 16
# The most that is written at once. TLS would keep a buffer of its largest write for good.
_PIECE_BYTES = 128 << 10


class Pipe(Generic[Received]):
    """One end of a connection on which each protobuf message follows its size.

    Iterating gives the peer's messages, and stops when the connection ends, however it does.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, received: type[Received]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._received = received
        self._writing = asyncio.Lock()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Received:
        try:
            (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
            if size <= MAX_MESSAGE_BYTES:
                return self._received.FromString(await self._reader.readexactly(size))
        except (OSError, asyncio.IncompleteReadError):
            pass
        raise StopAsyncIteration

    async def write(self, message: Message) -> None:
        """Sends a message, and waits while the peer is behind. Only the reader hears of a loss."""
        frame = _framed(message.SerializeToString())
        async with self._writing:
            while frame and not self._writer.is_closing():
                self._writer.write(frame[:_PIECE_BYTES])
                frame = frame[_PIECE_BYTES:]
                with contextlib.suppress(OSError):
                    await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()  # Its `close` would wait for a frozen peer to read.


def _framed(data: bytes) -> memoryview:
    return memoryview(_SIZE.pack(len(data)) + data)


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
        reader, writer = await _connect(address, network)
        writer.write(ticket)
        with contextlib.closing(Pipe(reader, writer, received)) as pipe:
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


async def _connect(address: Address, network: Network) -> _Streams:
    tls = network.tls
    try:
        async with asyncio.timeout(network.peer_timeout_s):
            return await asyncio.open_connection(
                *address,
                ssl=ssl_context(tls, is_server=False) if tls else None,
                server_hostname=(tls.server_name or address.host) if tls else None,
            )
    except OSError as error:
        cause = str(error) or "no answer"
        raise NoPipe(f"its --request-port, {address}, cannot be reached: {cause}") from None


class PipeServer:
    """A worker's request port. It takes only the connections that a call has offered."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._port = 0
        # By ticket: the calls that wait for their caller to connect.
        self._offered: dict[bytes, asyncio.Future[_Streams]] = {}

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
        server = await asyncio.start_server(
            self._match_ticket,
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
        connected = self._offered[ticket] = asyncio.Future()
        try:
            await context.write(response(offer=PipeOffer(port=self._port, ticket=ticket)))
            reader, writer = await connected
        finally:
            self._offered.pop(ticket, None)
        with contextlib.closing(Pipe(reader, writer, received)) as pipe:
            yield pipe

    async def _match_ticket(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            async with asyncio.timeout(self._network.peer_timeout_s):
                ticket = await reader.readexactly(_TICKET_BYTES)
        except (OSError, asyncio.IncompleteReadError):
            ticket = b""
        if (connected := self._offered.pop(ticket, None)) and not connected.done():
            connected.set_result((reader, writer))
        else:
            writer.transport.abort()


def _end_if_unanswered(listener: socket.socket, timeout_s: float) -> None:
    """Has the kernel end a pipe whose packets are lost, though its call's pings get through."""
    interval_s = max(1, round(timeout_s / 4))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval_s)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval_s)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(timeout_s * 1000))
