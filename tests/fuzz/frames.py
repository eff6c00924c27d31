"""Feeds any bytes to both ends of the data path. Only a refusal or a broken connection may come."""

import contextlib
import io
import socket
import struct
from unittest import mock

from kvrelay.v1 import tcp_pb2 as pb
from kvrelay_worker.kv.plan import to_tables
from kvrelay_worker.transports import reads
from kvrelay_worker.transports.base import RankSettings
from kvrelay_worker.transports.connection import Connection
from kvrelay_worker.transports.grants import Grant, Grants
from kvrelay_worker.transports.local import LocalTransport
from kvrelay_worker.transports.sealing import Sealer
from kvrelay_worker.transports.tcp import TcpTransport
from tests.support.caches import ArrayCache

SECRET = b"secret"
# It marks the blocks that are not granted, so that one that is served shows.
_FORBIDDEN = 0x5A5B5C5D


def frame(message):
    payload = message.SerializeToString()
    return struct.pack(">4sI", b"KVR1", len(payload)) + payload


def seeds():
    usual = {"handoff_id": "h", "secret": SECRET, "blocks": to_tables(((1, 2),))}
    for transport in "tcp", "local":
        for fields in (
            {},
            {"share": {"stop": 1, "units": 2, "first_layer": 1}},
            {"share": {"part_tokens": [2]}},
            {"check": {"phase": 3}},
            {"check": {"full": True}},
        ):
            yield pb.ReadRequest(transport=transport, **usual, **fields).SerializeToString()
    yield frame(pb.ReadRequest(transport="tcp", **usual)) * 2
    yield frame(pb.ReadResponse(size_bytes=9, num_spans=2)) + struct.pack("<4q", 64, 4, 128, 5)


class Target:
    def __init__(self):
        self._source, grants = ArrayCache(4, layers=2, content=2), Grants()
        self._source.kv[:, [0, 3]] = _FORBIDDEN
        grants.grant(Grant("h", SECRET, ((1, 2),)))
        self._server = reads.ReadServer(RankSettings(pull_timeout_s=0.2))
        for kind in TcpTransport, LocalTransport:
            kind(RankSettings(), self._server).register(self._source.cache, grants)
        self._server.close()  # Its connections come from here, and not through its port.

    def __call__(self, data):
        # Once as it is, and once under a right header, which chance would seldom make.
        for stream in data, struct.pack(">4sI", b"KVR1", len(data)) + data:
            self._to_source(stream)
            _to_reader(stream)

    def _to_source(self, stream):
        ours, theirs = socket.socketpair()
        with ours:
            ours.sendall(stream)
            ours.shutdown(socket.SHUT_WR)
            with theirs, contextlib.suppress(OSError), mock.patch.object(Sealer, "send", _check):
                self._server._serve(theirs)
            answer = b""
            with contextlib.suppress(ConnectionResetError):
                while part := ours.recv(1 << 20):
                    answer += part
        assert SECRET in stream or answer in (
            b"",
            frame(pb.ReadResponse(status=pb.READ_STATUS_REFUSED)),
        )


def _check(sealer, part):
    """In the place of encrypting it, after which it could not be told."""
    assert struct.pack("<i", _FORBIDDEN) * 2 not in part.tobytes()


class _Stream(io.BytesIO):
    def recv(self, size):
        assert size <= 1 << 26, "the peer chose the size of a buffer"
        return self.read(size)


def _to_reader(stream):
    """Stops short of the copy, which would be aimed at whatever process the bytes name."""
    connection = Connection(_Stream(stream))
    with contextlib.suppress(OSError):
        response = connection.receive_frame(pb.ReadResponse)
        if response.size_bytes < 1 << 40:  # A reader has compared it with its own plan.
            spans = reads.receive_addresses(connection, response)
            assert sum(size for _, size in spans.tolist()) == response.size_bytes
            assert all(
                address >= 0 and size > 0 and address + size < 1 << 63
                for address, size in spans.tolist()
            )
