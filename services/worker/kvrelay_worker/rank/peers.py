"""The connections that a rank keeps to the owners that it pulls from, and their clean-up."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import grpc

from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay.v1.owner_pb2 import PingRequest
from kvrelay.v1.owner_pb2_grpc import OwnerServiceStub
from kvrelay_worker.backoff import Backoff
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.rank.transport_speeds import TransportSpeeds
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import Link, PeerSilent, PullError, TransportFailed, Unusable

log = logging.getLogger(__name__)

_PING_INTERVAL_S = 5.0
# How long a link that has failed is passed over. It doubles each time that the link fails again.
_FIRST_PAUSE_S = 15.0
_LONGEST_PAUSE_S = 600.0


class Peer:
    """One incarnation of an owner, with a link to each of its ranks on each shared transport."""

    def __init__(
        self,
        handoff: Handoff,
        transports: Transports,
        network: Network,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self.users = 0
        self._id = handoff.owner.id
        self._channel = rpc.blocking_channel(handoff.owner_endpoint, network)
        self.owner = OwnerServiceStub(self._channel)
        self.ping = PingRequest(incarnation=handoff.owner.incarnation)
        self._timeout_s = network.peer_timeout_s
        self._has_answered = False
        self._links: dict[tuple[str, int], Link] = {
            (e.transport, e.rank): transports.by_name[e.transport].connect(e)
            for e in handoff.owner.data_endpoints
            if e.transport in transports.by_name
        }
        self._checkers = {
            (e.transport, e.rank): transports.checker(e) for e in handoff.owner.data_endpoints
        }
        self._pauses: dict[Link, Backoff] = {}
        self._transports = transports
        self._speeds: dict[int, TransportSpeeds] = defaultdict(TransportSpeeds)

    def greet(self) -> None:
        """Raises PullError until the owner has answered once.

        Most pulls make no call to it. So a closed port would go unnoticed, until pins expired.
        """
        if self._has_answered:
            return
        try:
            self.owner.Ping(self.ping, timeout=self._timeout_s)
        except grpc.RpcError as error:
            is_silent = error.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            kind = PeerSilent if is_silent else PullError
            raise kind(f"a call to its --owner-port failed: {error.details()}") from None
        self._has_answered = True

    def pull_blocks(self, handoff: Handoff, plan: Plan, transports: Sequence[str]) -> str:
        """Pulls a plan's blocks and checks them. Returns the name of the transport that worked."""
        if self._transports.are_automatic:
            transports = self._speeds[plan.source_rank].best_first(transports)
        began_s = self._clock()
        name = self._pull(handoff, plan, transports)
        size_bytes = self._transports.size_bytes(plan)
        self._speeds[plan.source_rank].note(name, size_bytes, self._clock() - began_s)
        self._checkers[name, plan.source_rank].verify(handoff.id, handoff.secret, plan)
        return name

    def close(self) -> None:
        for link in *self._links.values(), *self._checkers.values():
            link.close()
        self._channel.close()

    def _pull(self, handoff: Handoff, plan: Plan, transports: Sequence[str]) -> str:
        """Tries the transports in order. Any but the last is skipped if it has failed lately."""
        *preferred, last = transports
        for name in preferred:
            link = self._links[name, plan.source_rank]
            if self._is_paused(link):
                continue
            try:
                link.pull_blocks(handoff.id, handoff.secret, plan)
            except TransportFailed as error:
                self._pause(name, link, error)
                # This pull has used up its time, and its read may still write to the blocks.
                if isinstance(error, PeerSilent):
                    raise
            else:
                self._pauses.pop(link, None)
                return name
        self._links[last, plan.source_rank].pull_blocks(handoff.id, handoff.secret, plan)
        return last

    def _is_paused(self, link: Link) -> bool:
        backoff = self._pauses.get(link)
        return backoff is not None and backoff.is_paused

    def _pause(self, name: str, link: Link, error: TransportFailed) -> None:
        new = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, self._clock)
        backoff = self._pauses.setdefault(link, new)
        if backoff.is_paused:  # Pulls that fail together count once.
            return
        when = ""
        if isinstance(error, Unusable):
            backoff.pause_for_good()
        else:
            when = f" for {backoff.pause():g} s"
        log.warning("not using the %s transport with %s%s: %s", name, self._id, when, error)


class Peers:
    """Keeps each peer while it answers pings. A worker that has restarted is a new peer."""

    def __init__(
        self, transports: Transports, network: Network, ping_interval_s: float = _PING_INTERVAL_S
    ) -> None:
        self._transports = transports
        self._network = network
        self._ping_interval_s = ping_interval_s
        self._lock = threading.Lock()
        self._peers: dict[str, Peer] = {}
        self._closed = threading.Event()
        self._reaper = threading.Thread(target=self._reap, name="kvrelay-peers", daemon=True)
        self._reaper.start()

    def __len__(self) -> int:
        return len(self._peers)

    @contextlib.contextmanager
    def use(self, handoff: Handoff) -> Iterator[Peer]:
        """Yields the handoff's owner as a Peer, which is not closed while it is in use."""
        with self._lock:
            peer = self._peers.get(handoff.owner.incarnation)
            if peer is None:
                peer = Peer(handoff, self._transports, self._network)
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
        """Pings every peer at each interval, and drops those that do not answer."""
        while not self._closed.wait(self._ping_interval_s):
            pings = {
                incarnation: peer.owner.Ping.future(peer.ping, timeout=_PING_INTERVAL_S)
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
