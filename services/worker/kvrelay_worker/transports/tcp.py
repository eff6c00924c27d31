"""The `tcp` transport. Host memory goes from one cache to the other with no copy between."""

import socket

from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.cache import Blocks, Heads
from kvrelay_worker.plan import Plan
from kvrelay_worker.transports.frames import send_frame
from kvrelay_worker.transports.reads import ReadLink, ReadTransport
from kvrelay_worker.transports.vectored import receive_spans, send_spans


class TcpTransport(ReadTransport):
    name = "tcp"

    def connect(self, peer: DataEndpoint) -> ReadLink:
        return _Link(peer, self._cache, self._settings.pull_timeout_s)

    def _answer(
        self,
        connection: socket.socket,
        request: pb.ReadRequest,
        response: pb.ReadResponse,
        blocks: Blocks,
        heads: Heads,
    ) -> None:
        send_frame(connection, response)
        if self._cache.device:
            self._cache.device.send(connection, blocks, heads)
        else:
            send_spans(connection, self._cache.spans(blocks, heads, request.part_tokens))


class _Link(ReadLink):
    def _take(self, connection: socket.socket, response: pb.ReadResponse, plan: Plan) -> None:
        if self._cache.device:
            self._cache.device.receive(connection, plan.destination, plan.destination_heads)
        else:
            receive_spans(connection, self._destination(plan))
