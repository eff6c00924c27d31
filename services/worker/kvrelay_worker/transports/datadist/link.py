"""A reader's link to one source rank: made at the first pull, and made again after it breaks."""

import socket
import threading

from kvrelay.addresses import Address
from kvrelay.network import Network
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import (
    PullError,
    StillWriting,
    TransportBroken,
    TransportFailed,
    TransportSilent,
)
from kvrelay_worker.transports.datadist import presence
from kvrelay_worker.transports.datadist.library import LINK_TIMEOUT_MS, Library
from kvrelay_worker.transports.datadist.regions import Regions
from kvrelay_worker.transports.datadist.statuses import NO_ANSWER, Action, action_for, explain
from kvrelay_worker.transports.line import Line

_SUCCESS = "LLM_SUCCESS"


class DatadistLink:
    def __init__(
        self,
        library: Library,
        regions: Regions,
        num_blocks: int,
        peer: DataEndpoint,
        network: Network,
    ) -> None:
        self._network = network
        self._library = library
        self._regions = regions
        self._num_blocks = num_blocks
        self._peer = peer.datadist
        self._address = Address.parse(peer.address)
        # Keeps relinking from overlapping a pull. The library runs a link's pulls in turn anyway.
        self._lock = threading.Lock()
        self._line = Line(self._lock)
        # The connection that tells the source this reader is alive. None while there is no link.
        self._presence: socket.socket | None = None
        self._given_up_by: str | None = None

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """The source sees no read, so the secret is unused. The owner confirms the pull later."""
        self._check(plan)
        with self._line.join():
            for model_id, regions in enumerate(self._regions.sets):
                source, destination = plan.source[regions.group], plan.destination[regions.group]
                if source:
                    self._pull(model_id, source, destination)

    def close(self) -> None:
        with self._lock:
            if self._presence:
                self._unlink()

    def _check(self, plan: Plan) -> None:
        """Checks what the library does not: the layouts, and block ids after a run's first."""
        whole = not (plan.source_heads or plan.destination_heads or plan.part_tokens)
        if self._peer.rows != self._regions.digest or not whole:
            raise PullError(f"{self._address} lays its blocks out differently")
        for groups, limit in (
            (plan.source, self._peer.num_blocks),
            (plan.destination, self._num_blocks),
        ):
            if any(not 0 <= block < limit for group in groups for block in group):
                raise PullError(f"a block is outside a pool of {limit}")

    def _pull(self, model_id: int, source: tuple[int, ...], destination: tuple[int, ...]) -> None:
        for _ in range(2):
            self._ensure_linked()
            status = self._library.pull_blocks(self._peer.cluster_id, model_id, source, destination)
            if status == _SUCCESS:
                return
            # A pull can fail part-way with any status. The library then tries to abort it, but
            # only an unlink reports whether an abort worked.
            if (unlinked := self._unlink()) != _SUCCESS:
                self._given_up_by = unlinked
                cause = f"{status}, and then {unlinked}. Restart this worker to free the blocks"
                raise StillWriting(f"could not stop a pull from {self._address}: {cause}")
            if action_for(status) is not Action.LINK:
                break
        raise self._failure("pull from", status)

    def _ensure_linked(self) -> None:
        if self._library.broken_by:
            raise TransportBroken(explain(self._library.broken_by))
        if self._given_up_by:
            raise TransportFailed(f"gave up on {self._address} after {explain(self._given_up_by)}")
        if self._presence:
            return
        port = Address(self._address.host, self._peer.presence_port)
        for timeout_ms in LINK_TIMEOUT_MS, 3 * LINK_TIMEOUT_MS:
            self._presence = presence.announce(
                port,
                self._library.cluster_id,
                self._library.npu,
                self._peer.cluster_id,
                self._network,
            )
            status = self._library.link(self._peer.cluster_id, self._address, timeout_ms)
            if status == _SUCCESS:
                return
            if status == NO_ANSWER:
                self._withdraw()  # The library's side is unlinked once the handshake ends.
            else:
                self._unlink()
            if status not in ("LLM_TIMEOUT", "LLM_ALREADY_LINK"):
                break
        raise self._failure("link to", status)

    def _unlink(self) -> str:
        status = self._library.unlink(self._peer.cluster_id)
        self._withdraw()
        return status

    def _withdraw(self) -> None:
        if self._presence:
            presence.withdraw(self._presence)
            self._presence = None

    def _failure(self, attempt: str, status: str) -> PullError:
        if action_for(status) is Action.GIVE_UP_PEER:
            self._given_up_by = status
        message = f"could not {attempt} {self._address}: {explain(status)}"
        if self._library.broken_by:
            return TransportBroken(message)
        is_silent = status in ("LLM_TIMEOUT", NO_ANSWER)
        return TransportSilent(message) if is_silent else TransportFailed(message)
