"""A connection between two ranks: the frames of tcp.proto, over TLS if the fleet has that."""

import contextlib
import socket
import ssl
import struct
from collections.abc import Callable
from typing import Any, Self, TypeVar

from google.protobuf.message import DecodeError, Message

from kvrelay.net.addresses import Address
from kvrelay.net.tls import Tls, ssl_context

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_MAGIC = b"KVR1"
_HEADER = struct.Struct(">4sI")
# A million tokens in blocks of 16 need under 200 KB for each cache group.
MAX_FRAME_BYTES = 4 << 20
# A TLS record's type, version and length.
_RECORD_HEADER = struct.Struct(">BHH")
_RECORD_TYPES = range(20, 24)
# The size that a peer states is believed only as its bytes arrive.
_MAX_RECEIVE_BYTES = 1 << 20
_OTHER_SETTINGS = "as when the cluster tokens or TLS differ"


class FrameError(ConnectionError):
    """The peer broke the protocol."""


class Connection:
    """A blocking socket that carries frames, and raw bytes between them.

    Every method raises OSError, which for a timeout is a BlockingIOError.
    """

    def __init__(self, opened: socket.socket) -> None:
        self.socket = opened
        self._timeouts_s: tuple[float, float] | None = None
        self._tls: ssl.SSLObject | None = None
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()

    @classmethod
    def dial(cls, address: Address, tls: Tls | None, timeout_s: float) -> Self:
        with contextlib.ExitStack() as unless_done:
            opened = unless_done.enter_context(socket.create_connection(address, timeout_s))
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = cls(opened)
            connection.set_timeouts(send_s=timeout_s, receive_s=timeout_s)
            if tls:
                connection._shake_hands(tls, tls.server_name or address.host)
            unless_done.pop_all()
        return connection

    @classmethod
    def accept(cls, accepted: socket.socket, tls: Tls | None, timeout_s: float) -> Self:
        connection = cls(accepted)
        connection.set_timeouts(send_s=timeout_s, receive_s=timeout_s)
        if tls:
            connection._shake_hands(tls, None)
        return connection

    def set_timeouts(self, *, send_s: float, receive_s: float) -> None:
        """Sets timeouts in the kernel, so that one call can wait for a whole buffer. 0 is none."""
        if self._timeouts_s == (send_s, receive_s):
            return
        self._timeouts_s = send_s, receive_s
        self.socket.settimeout(None)
        for option, seconds in (socket.SO_SNDTIMEO, send_s), (socket.SO_RCVTIMEO, receive_s):
            timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
            self.socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def close(self) -> None:
        self.socket.close()

    def send_frame(self, message: Message, then: bytes = b"") -> None:
        """Sends `then` in the same call, so that the peer wakes once."""
        payload = message.SerializeToString()
        self.send(_HEADER.pack(_MAGIC, len(payload)) + payload + then)

    def receive_frame(self, kind: type[M]) -> M:
        magic, size = _HEADER.unpack(self.receive(_HEADER.size))
        if magic != _MAGIC:
            raise FrameError(f"the peer does not speak kvrelay's protocol, {_OTHER_SETTINGS}")
        if size > MAX_FRAME_BYTES:
            raise FrameError(f"a frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
        try:
            return kind.FromString(self.receive(size))
        except DecodeError:
            raise FrameError("a frame is malformed") from None

    def send(self, data: bytes) -> None:
        if self._tls:
            self._tls.write(data)
            data = self._outgoing.read()
        self.send_raw(data)

    def receive(self, size: int) -> bytes:
        data = bytearray()
        while wanted := min(size - len(data), _MAX_RECEIVE_BYTES):
            if self._tls:
                part = self._with_records(self._tls.read, wanted)
            else:
                part = self.socket.recv(wanted)
            if not part:
                raise ConnectionError("the peer closed the connection")
            data += part
        return bytes(data)

    def send_raw(self, data: Any) -> None:
        """Sends bytes beside TLS, between two of its records."""
        self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def receive_raw(self, buffer: Any) -> None:
        """Fills a buffer of bytes with what the peer's `send_raw` sent."""
        left = memoryview(buffer)
        while left:
            count = self.socket.recv_into(left, flags=socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the peer closed the connection")
            left = left[count:]

    def _shake_hands(self, tls: Tls, server_name: str | None) -> None:
        is_server = server_name is None
        context = ssl_context(tls, is_server)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server, server_name)
        try:
            self._with_records(self._tls.do_handshake)
        except (ssl.SSLError, ConnectionError) as error:
            raise FrameError(f"the TLS handshake failed, {_OTHER_SETTINGS}: {error}") from None

    def _with_records(self, step: Callable[..., T], *arguments: object) -> T:
        """Gives TLS one record at a time until `step` is done, as raw bytes may follow the last."""
        while True:
            try:
                return step(*arguments)
            except ssl.SSLWantReadError:
                pass
            finally:
                if self._outgoing.pending:
                    self.send_raw(self._outgoing.read())
            header = bytearray(_RECORD_HEADER.size)
            self.receive_raw(header)
            record_type, _, size = _RECORD_HEADER.unpack(header)
            if record_type not in _RECORD_TYPES:
                raise FrameError("the peer sent no TLS record")
            body = bytearray(size)
            self.receive_raw(body)
            self._incoming.write(header + body)
