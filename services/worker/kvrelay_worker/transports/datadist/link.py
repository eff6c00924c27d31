"""A reader's pulls from one source rank, and what it does when one fails."""

import functools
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
from kvrelay_worker.transports.datadist.library import Library
from kvrelay_worker.transports.datadist.partners import Partner
from kvrelay_worker.transports.datadist.regions import Regions
from kvrelay_worker.transports.datadist.slots import MODEL_ID, Slots
from kvrelay_worker.transports.datadist.staged_reads import StagedReader
from kvrelay_worker.transports.datadist.statuses import (
    NO_ANSWER,
    SUCCESS,
    Action,
    action_for,
    explain,
)
from kvrelay_worker.transports.pull_queue import PullQueue
from kvrelay_worker.transports.reads import Permission


class DatadistLink:
    """Pulls straight from cache to cache where their rows match, and else by a staged read."""

    def __init__(
        self,
        library: Library,
        partner: Partner,
        regions: Regions,
        slots: Slots,
        cache: Cache,
        peer: DataEndpoint,
        settings: RankSettings,
    ) -> None:
        self._partner = partner
        self._library = library
        self._regions = regions
        self._cache = cache
        self._permission = Permission(peer, cache, settings)
        pull_rows = functools.partial(self._pull, MODEL_ID)
        self._staged = StagedReader(peer, cache, settings, slots, pull_rows)
        self._peer = peer.datadist
        self._address = Address.parse(peer.address)
        # The library runs a link's pulls in turn anyway.
        self._queue = PullQueue(partner.lock)
        self._given_up_by: str | None = None

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        if not plan.num_blocks:
            return
        with self._queue.enqueue():
            self._ensure_linked()  # First, as a staged read's source holds a slot once it is asked.
            if self._copies_rows(plan):
                self._permission.pull_blocks(handoff_id, secret, plan)
                self._pull_directly(plan)
            else:
                self._staged.pull_blocks(handoff_id, secret, plan)

    def close(self) -> None:
        self._staged.close()
        self._permission.close()
        with self._partner.lock:
            self._partner.unlink()

    def _copies_rows(self, plan: Plan) -> bool:
        """Whether the plan can be copied row by row, with no staging.

        The library compares no layouts, and would copy the wrong bytes between unequal ones.
        """
        share = plan.share
        has_all_layers = len(self._cache.views(share)) == len(self._cache.tensors)
        is_whole = has_all_layers and not (share.stretch or share.part_tokens)
        return is_whole and bool(self._regions.sets) and self._peer.rows == self._regions.digest

    def _pull_directly(self, plan: Plan) -> None:
        """Copies the blocks by one-sided reads, which the source does not see."""
        for model_id, regions in enumerate(self._regions.sets):
            if source := plan.source[regions.group]:
                self._pull(model_id, source, plan.destination[regions.group])

    def _pull(self, model_id: int, source: Sequence[int], destination: Sequence[int]) -> None:
        for _ in range(2):
            self._ensure_linked()
            status = self._library.pull_blocks(self._peer.cluster_id, model_id, source, destination)
            if status == SUCCESS:
                return
            # A pull can fail part-way with any status. The library then tries to abort it, but
            # only an unlink reports whether an abort worked.
            if (unlinked := self._partner.unlink()) != SUCCESS:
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
        if (status := self._partner.link(self._address, self._peer.presence_port)) != SUCCESS:
            raise self._failure("link to", status)

    def _failure(self, attempt: str, status: str) -> PullError:
        if action_for(status) is Action.GIVE_UP_PEER:
            self._given_up_by = status
        message = f"could not {attempt} {self._address}: {explain(status)}"
        if self._library.broken_by:
            return TransportBroken(message)
        is_silent = status in ("LLM_TIMEOUT", NO_ANSWER)
        return TransportSilent(message) if is_silent else TransportFailed(message)
