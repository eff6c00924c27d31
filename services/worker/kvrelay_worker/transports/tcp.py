"""The `tcp` transport: the source sends the blocks' bytes, encrypted and with a tag over them."""

import functools
from concurrent.futures import ThreadPoolExecutor

from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv import host_memory
from kvrelay_worker.kv.plan import Plan, split
from kvrelay_worker.transports.reads import Allowed, Read, ReadLink, ReadTransport
from kvrelay_worker.transports.sealing import MAX_MESSAGE_BYTES, Opener, Sealer

# One stream is bound by one core, by its window, and in a cloud by a limit on each flow.
_MAX_STREAMS = 4
_MIN_STREAM_BYTES = 8 << 20


class TcpTransport(ReadTransport):
    """Serves a read by sending its bytes on the connection that asked for it."""

    name = "tcp"

    def connect(self, peer: DataEndpoint) -> ReadLink:
        return _Link(peer, self._cache, self._settings)

    def _answer(self, read: Read) -> None:
        sealer = Sealer(read.connection, read.request)
        read.response.key = sealer.key
        read.connection.send_frame(read.response)
        if self._cache.device:
            self._cache.device.send(sealer.send, read.blocks, read.share)
        else:
            host_memory.send(self._cache, sealer.send, read.blocks, read.share)
        sealer.finish()


class _Link(ReadLink):
    """Receives a read's bytes, and decrypts them into the cache."""

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """Pulls the blocks. A large pull is several reads at once, each on its own connection."""
        size_bytes = self._size_bytes(plan)
        worthwhile = min(_MAX_STREAMS, size_bytes // _MIN_STREAM_BYTES)
        first, *others = split(plan, max(worthwhile, size_bytes // MAX_MESSAGE_BYTES + 1))
        read = functools.partial(super().pull_blocks, handoff_id, secret)
        # Leaving this block waits for every read, so none writes after a failure.
        with ThreadPoolExecutor(_MAX_STREAMS, "kvrelay-stream") as helpers:
            results = helpers.map(read, others)
            read(first)
        list(results)

    def _take(self, read: Allowed, plan: Plan) -> None:
        opener = Opener(read.connection, read.request, read.response.key)
        blocks = plan.destination
        if self._cache.device:
            self._cache.device.receive(opener.receive, blocks, plan.share)
        else:
            host_memory.receive(self._cache, opener.receive, blocks, plan.share)
        opener.finish()
