"""A reader's link to one source rank: made at the first pull, and made again after it breaks."""

import functools
import socket
import threading
from collections.abc import Sequence

from kvrelay.net.addresses import Address
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import (
    PullError,
    RankSettings,
    StillWriting,
    TransportBroken,
    TransportFailed,
    TransportSilent,
)
from kvrelay_worker.transports.datadist import presence
from kvrelay_worker.transports.datadist.library import LINK_TIMEOUT_MS, Library
from kvrelay_worker.transports.datadist.regions import Regions
from kvrelay_worker.transports.datadist.slots import MODEL_ID, Slots
from kvrelay_worker.transports.datadist.staged_reads import StagedReader
from kvrelay_worker.transports.datadist.statuses import NO_ANSWER, Action, action_for, explain
from kvrelay_worker.transports.pull_queue import PullQueue

_SUCCESS = "LLM_SUCCESS"


class DatadistLink:
    """Pulls straight from cache to cache where their rows match, and else by a staged read."""

    def __init__(
        self,
        library: Library,
        regions: Regions,
        slots: Slots,
        cache: Cache,
        peer: DataEndpoint,
        settings: RankSettings,
    ) -> None:
        self._network = settings.network
        self._library = library
        self._regions = regions
        self._num_blocks = cache.num_blocks
        pull_rows = functools.partial(self._pull, MODEL_ID)
        self._staged = StagedReader(peer, cache, settings, slots, pull_rows)
        self._peer = peer.datadist
        self._address = Address.parse(peer.address)
        # Keeps relinking from overlapping a pull. The library runs a link's pulls in turn anyway.
        self._lock = threading.Lock()
        self._queue = PullQueue(self._lock)
        # The connection that tells the source this reader is alive. None while there is no link.
        self._presence: socket.socket | None = None
        self._given_up_by: str | None = None

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        with self._queue.enqueue():
            if self._copies_rows(plan):
                self._pull_directly(plan)
            elif plan.num_blocks:
                self._ensure_linked()  # First, as the source holds a slot once it is asked.
                self._staged.pull_blocks(handoff_id, secret, plan)

    def close(self) -> None:
        self._staged.close()
        with self._lock:
            if self._presence:
                self._unlink()

    def _copies_rows(self, plan: Plan) -> bool:
        """Whether the plan can be copied row by row, with no staging.

        The library compares no layouts, and would copy the wrong bytes between unequal ones.
        """
        whole = not (plan.source_heads or plan.destination_heads or plan.part_tokens)
        return whole and bool(self._regions.sets) and self._peer.rows == self._regions.digest

    def _pull_directly(self, plan: Plan) -> None:
        """Copies the blocks by one-sided reads, from cache to cache.

        The source sees no such read, so it takes no secret. The owner confirms it later.
        """
        # The library checks only the first block of each run.
        for groups, limit in (
            (plan.source, self._peer.num_blocks),
            (plan.destination, self._num_blocks),
        ):
            if any(not 0 <= block < limit for group in groups for block in group):
                raise PullError(f"a block is outside a pool of {limit}")
        for model_id, regions in enumerate(self._regions.sets):
            if source := plan.source[regions.group]:
                self._pull(model_id, source, plan.destination[regions.group])

    def _pull(self, model_id: int, source: Sequence[int], destination: Sequence[int]) -> None:
        for _ in range(2):
            self._ensure_linked()
            status = self._library.pull_blocks(self._peer.cluster_id, model_id, source, destination)
            if status == _SUCCESS:
                return
            # A pull can fail part-way with any status. The library then tries to abort it, but
            # only an unlink reports whether an abort worked.
            if (unlinked := self._unlink()) != _SUCCESS:
                self._given_up_by = unlinked
                cause = f"{status}, and then {unlinked}. Restart this worker to free its memory"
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
