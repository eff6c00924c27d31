"""A decode rank's kept links to prefill workers, and their clean-up."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import grpc

from kvrelay import rpc
from kvrelay.v1.fleet_pb2 import DataEndpoint, Handoff
from kvrelay.v1.owner_pb2 import PingRequest
from kvrelay.v1.owner_pb2_grpc import OwnerServiceStub
from kvrelay_worker.transports.base import Link, Transport

_PING_INTERVAL_S = 5.0


@dataclass
class Peer:
    link: Link
    channel: grpc.Channel
    owner: OwnerServiceStub
    users: int = 0

    def close(self) -> None:
        self.link.close()
        self.channel.close()


class Links:
    """Keyed by incarnation, so that a worker restarted at the same address starts afresh."""

    def __init__(self, transport: Transport, ping_interval_s: float = _PING_INTERVAL_S) -> None:
        self._transport = transport
        self._ping_interval_s = ping_interval_s
        self._lock = threading.Lock()
        self._peers: dict[str, Peer] = {}
        self._closed = threading.Event()
        self._reaper = threading.Thread(target=self._reap, name="kvrelay-links", daemon=True)
        self._reaper.start()

    def __len__(self) -> int:
        return len(self._peers)

    @contextlib.contextmanager
    def use(self, handoff: Handoff, endpoint: DataEndpoint) -> Iterator[Peer]:
        with self._lock:
            peer = self._peers.get(handoff.owner.incarnation)
            if peer is None:
                link = self._transport.connect(endpoint)
                channel = rpc.blocking_channel(handoff.owner_endpoint)
                peer = Peer(link, channel, OwnerServiceStub(channel))
                self._peers[handoff.owner.incarnation] = peer
            peer.users += 1
        try:
            yield peer
        finally:
            with self._lock:
                peer.users -= 1

    def close(self) -> None:
        self._closed.set()
        self._reaper.join()
        for incarnation in list(self._peers):
            self._drop(incarnation)

    def _reap(self) -> None:
        while not self._closed.wait(self._ping_interval_s):
            pings = {
                incarnation: peer.owner.Ping.future(
                    PingRequest(incarnation=incarnation), timeout=_PING_INTERVAL_S
                )
                for incarnation, peer in self._peers.copy().items()
            }
            for incarnation, ping in pings.items():
                if ping.exception():
                    self._drop(incarnation)

    def _drop(self, incarnation: str) -> None:
        with self._lock:
            if self._peers[incarnation].users:
                return
            peer = self._peers.pop(incarnation)
        peer.close()
