"""One rank's part in handoffs. The model's thread calls these methods, and none waits on a peer."""

import logging
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc

from kvrelay import logs
from kvrelay.reasons import Fallback
from kvrelay.v1.owner_pb2 import ConfirmPullRequest
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.rank.orders import Orders, Progress, PullOrder, PullResult, Revocation
from kvrelay_worker.rank.peers import Links
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.grants import Grants

log = logging.getLogger(__name__)

# More pulls than this wait their turn. The size of the pool bounds how many there can be.
_PULL_THREADS = 8
# A read can be confirmed before its thread has noted its end. Interrupting that one would only
# cost a kept connection.
_READ_GRACE_S = 0.25


class PrefillRank:
    def __init__(self, names: Sequence[str], settings: RankSettings, cache: Cache) -> None:
        self._grants = Grants()
        self._unpinning: list[tuple[Revocation, float]] = []
        self.transports = Transports(names, settings, cache, self._grants)

    def obey(self, orders: Orders) -> None:
        for grant in orders.grants:
            self._grants.grant(grant)
        for revocation in orders.revocations:
            self._grants.revoke(revocation.handoff_id)
            self._unpinning.append((revocation, time.monotonic() + _READ_GRACE_S))

    def end_step(self, orders: Orders) -> None:
        """The step's output may lead to a pin, so its KV must be in memory before it returns."""
        if orders.grants:
            self.transports.fence()()

    def progress(self) -> Progress:
        """vLLM frees the blocks that this reports, so it waits for reads in flight."""
        progress, waiting = Progress(), []
        for revocation, deadline in self._unpinning:
            if self._grants.is_being_read(revocation.handoff_id):
                waiting.append((revocation, deadline))
                if time.monotonic() > deadline:
                    self._grants.interrupt_reads(revocation.handoff_id)
            elif revocation.pinned_request_id is not None:
                progress.unpinned_request_ids.add(revocation.pinned_request_id)
        self._unpinning = waiting
        return progress

    def close(self) -> None:
        self.transports.close()


class DecodeRank:
    def __init__(self, names: Sequence[str], settings: RankSettings, cache: Cache) -> None:
        self._cache = cache
        self._rank = settings.rank
        self.transports = Transports(names, settings, cache, None)
        self._links = Links(self.transports, settings.network)
        self._confirm_timeout_s = settings.network.peer_timeout_s
        self._threads = ThreadPoolExecutor(_PULL_THREADS, "kvrelay-pull")
        self._results: queue.SimpleQueue[PullResult] = queue.SimpleQueue()

    def obey(self, orders: Orders) -> None:
        for order in orders.pulls:
            self._threads.submit(self._run, order, self.transports.fence())
        for request_id in orders.doomed_request_ids:
            self._results.put(PullResult(request_id, Fallback.CLAIM_FAILED))

    def end_step(self, orders: Orders) -> None:
        pass

    def progress(self) -> Progress:
        return Progress(results=[self._results.get() for _ in range(self._results.qsize())])

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._links.close()
        self.transports.close()

    def _run(self, order: PullOrder, wait_for_device: Callable[[], None]) -> None:
        """Always reports, or vLLM would hold the request's blocks for good."""
        owner_id, started = order.handoff.owner.id, time.perf_counter()
        logs.REQUEST_ID.set(order.handoff.origin.request_id)
        result = PullResult(order.request_id, Fallback.PULL_FAILED)
        try:
            wait_for_device()  # The engine may still be writing the blocks for their last user.
            result = self._pull(order)
        except PullError as error:
            log.warning("a pull from %s failed: %s", owner_id, error)
            result = PullResult(order.request_id, error.reason)
        except grpc.RpcError as error:
            log.warning("%s did not confirm a pull: %s", owner_id, error.details())
            result = PullResult(order.request_id, Fallback.NOT_CONFIRMED)
        except Exception:
            log.exception("a pull from %s failed", owner_id)
        self._results.put(replace(result, duration_ms=(time.perf_counter() - started) * 1000))

    def _pull(self, order: PullOrder) -> PullResult:
        handoff = order.handoff
        plans = order.plans[self._rank]
        with self._links.use(handoff) as peer:
            used = [peer.pull_blocks(handoff, plan, order.transports) for plan in plans]
            # vLLM caches the blocks as soon as this rank reports, so the owner's word comes first.
            confirmation = ConfirmPullRequest(
                handoff_id=handoff.id,
                secret=handoff.secret,
                claimant=order.claimant,
                rank=self._rank,
                num_ranks=len(order.plans),
            )
            peer.owner.ConfirmPull(confirmation, timeout=self._confirm_timeout_s)
        return PullResult(
            order.request_id,
            size_bytes=self._cache.size_bytes(plans[0].destination, None, plans[0].part_tokens),
            transport=used[-1],
        )
