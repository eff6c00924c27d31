"""The `tcp` transport. In host memory, the socket reads and writes the caches directly."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor

from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.plan import Plan, split
from kvrelay_worker.transports.frames import send_frame
from kvrelay_worker.transports.reads import Read, ReadLink, ReadTransport
from kvrelay_worker.transports.vectored import receive_spans, send_spans

# One stream is bound by one core, by its window, and in a cloud by a limit on each flow.
_MAX_STREAMS = 4
_MIN_STREAM_BYTES = 8 << 20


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
    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """A large pull is several reads at once, each on a connection of its own."""
        worthwhile = self._size_bytes(plan) // _MIN_STREAM_BYTES
        first, *others = split(plan, max(1, min(_MAX_STREAMS, worthwhile)))
        read = functools.partial(super().pull_blocks, handoff_id, secret)
        # Leaving this block waits for every read, so none writes after a failure.
        with ThreadPoolExecutor(_MAX_STREAMS, "kvrelay-stream") as helpers:
            results = helpers.map(read, others)
            read(first)
        list(results)

    def _take(self, connection: socket.socket, response: pb.ReadResponse, plan: Plan) -> None:
        if self._cache.device:
            self._cache.device.receive(connection, plan.destination, plan.destination_heads)
        else:
            receive_spans(connection, self._destination(plan))
