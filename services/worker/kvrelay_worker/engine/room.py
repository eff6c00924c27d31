"""Keeps handoffs from holding the KV blocks that the engine's own requests wait for."""

import logging
import math

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay.fleet.reasons import LocalPrefill
from kvrelay_worker.engine.prefix_cache import PrefixCache
from kvrelay_worker.handoff.claimant import Claimant
from kvrelay_worker.handoff.owner import Owner
from kvrelay_worker.handoff.starvation import Starvation
from kvrelay_worker.vllm_patches.scheduler import take_back_blocks

log = logging.getLogger(__name__)


class Room:
    """Frees blocks for waiting requests, by ending loans and pins and undoing pulls.

    Called on the scheduler's thread.
    """

    def __init__(
        self,
        owner: Owner,
        claimant: Claimant,
        manager: KVCacheManager,
        cache: PrefixCache,
        starvation: Starvation,
    ) -> None:
        self._owner = owner
        self._claimant = claimant
        self._manager = manager
        self._cache = cache
        self._starvation = starvation
        # vLLM has asked about a waiting request in this step, and then found no blocks for it.
        self._is_short = False
        # By id, the requests that hold blocks for a pull and have not run: during it, and after.
        self._loading: dict[str, Request] = {}
        self._loaded: dict[str, Request] = {}

    def asked(self, wants_blocks: bool) -> None:
        """vLLM has asked about a waiting request. Unless `allocated` follows, it had no blocks."""
        self._is_short = wants_blocks

    def allocated(self, request: Request, is_for_pull: bool) -> None:
        self._is_short = False
        self.forget(request.request_id)
        if is_for_pull:
            self._loading[request.request_id] = request

    def pull_settled(self, request_id: str) -> None:
        if request := self._loading.pop(request_id, None):
            self._loaded[request_id] = request

    def forget(self, request_id: str) -> None:
        self._loading.pop(request_id, None)
        self._loaded.pop(request_id, None)

    def make(self, step: SchedulerOutput) -> None:
        """Ends the loans that are in the way at once, and takes back more if the engine starves."""
        is_short = self._is_short
        self._is_short = False
        num_running = len(step.num_scheduled_tokens)
        is_blocked = is_short or bool(self._loaded and not num_running)
        # Each running request may need one more block at the next step.
        for handoff_id in self._cache.loans_in_the_way(math.inf if is_blocked else num_running):
            self._owner.cancel(handoff_id)
        is_starved = is_blocked and not num_running and not self._claimant.num_pulling()
        if self._starvation.step(is_starved):
            self._take_back()

    def _take_back(self) -> None:
        """Ends the newest pin, or else frees the blocks of requests that pulled and have not run.

        It is called at each step until a request runs again, so it takes no more than that needs.
        """
        if self._owner.is_unpinning():
            return
        if pin := self._owner.cancel_newest():
            log.warning("no request can get KV blocks, so handoff %s ends early", pin.handoff_id)
        elif self._loaded:
            log.warning("no request can get KV blocks, so %d give theirs back", len(self._loaded))
            for request in self._loaded.values():
                take_back_blocks(self._manager, request)
                self._claimant.count_local(LocalPrefill.PREEMPTED)
            self._loaded.clear()
