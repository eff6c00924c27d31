"""The `tcp` transport. In host memory, the socket reads and writes the caches directly."""

import socket

from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.frames import send_frame
from kvrelay_worker.transports.reads import Read, ReadLink, ReadTransport
from kvrelay_worker.transports.vectored import receive_spans, send_spans


class TcpTransport(ReadTransport):
    name = "tcp"

    def connect(self, peer: DataEndpoint) -> ReadLink:
        return _Link(peer, self._cache, self._settings)

    def _answer(self, read: Read) -> None:
        send_frame(read.connection, read.response)
        if self._cache.device:
            self._cache.device.send(read.connection, read.blocks, read.heads)
        else:
            send_spans(read.connection, read.spans(self._cache))


class _Link(ReadLink):
    def _take(self, connection: socket.socket, response: pb.ReadResponse, plan: Plan) -> None:
        if self._cache.device:
            self._cache.device.receive(connection, plan.destination, plan.destination_heads)
        else:
            receive_spans(connection, self._destination(plan))
