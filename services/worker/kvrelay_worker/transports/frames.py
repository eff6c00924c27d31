"""Sends and receives length-prefixed protobuf messages on a socket, as tcp.proto specifies."""

import socket
import struct
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

M = TypeVar("M", bound=Message)

_MAGIC = b"KVR1"
_HEADER = struct.Struct(">4sI")
# A million tokens in blocks of 16 need under 200 KB for each cache group.
MAX_FRAME_BYTES = 4 << 20


class FrameError(ConnectionError):
    pass


def send_frame(connection: socket.socket, message: Message) -> None:
    payload = message.SerializeToString()
    connection.sendall(_HEADER.pack(_MAGIC, len(payload)) + payload, socket.MSG_NOSIGNAL)


def receive_frame(connection: socket.socket, kind: type[M]) -> M:
    magic, size = _HEADER.unpack(receive_bytes(connection, _HEADER.size))
    if magic != _MAGIC:
        raise FrameError("the peer does not speak kvrelay's protocol")
    if size > MAX_FRAME_BYTES:
        raise FrameError(f"a frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
    try:
        return kind.FromString(receive_bytes(connection, size))
    except DecodeError:
        raise FrameError("a frame is malformed") from None


def receive_bytes(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        part = connection.recv(size - len(data))
        if not part:
            raise ConnectionError("the peer closed the connection")
        data += part
    return bytes(data)
