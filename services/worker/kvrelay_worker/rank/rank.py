"""One rank of an engine: it serves the blocks of its own handoffs, and pulls those of others."""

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
from kvrelay_worker.rank.orders import FailOrder, Order, PullOrder, PullResult, Revocation
from kvrelay_worker.rank.peers import Peers
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import PullError, RankSettings
from kvrelay_worker.transports.grants import Grant, Grants

log = logging.getLogger(__name__)

# More pulls than this wait their turn. The size of the pool bounds how many there can be.
_PULL_THREADS = 8
# A read can be confirmed before its thread has noted its end. Interrupting that one would only
# cost a kept connection.
_READ_GRACE_S = 0.25


class Rank:
    """vLLM calls the public methods on the model's thread, so none of them waits for a peer."""

    def __init__(self, names: Sequence[str], settings: RankSettings, cache: Cache) -> None:
        self._cache = cache
        self._settings = settings
        self._grants = Grants()
        self.transports = Transports(
            names, settings, cache, self._grants if settings.serves_blocks else None
        )
        # Each with the time after which its reads are interrupted.
        self._revoked: list[tuple[Revocation, float]] = []
        self._peers = Peers(self.transports, settings.network)
        self._threads = ThreadPoolExecutor(_PULL_THREADS, "kvrelay-pull")
        self._results: queue.SimpleQueue[PullResult] = queue.SimpleQueue()

    def start_step(self, orders: Sequence[Order]) -> None:
        for order in orders:
            match order:
                case Grant():
                    self._grants.grant(order)
                case Revocation():
                    self._grants.revoke(order.handoff_id)
                    self._revoked.append((order, time.monotonic() + _READ_GRACE_S))
                case PullOrder():
                    self._threads.submit(self._run, order, self.transports.fence())
                case FailOrder():
                    self._results.put(PullResult(order.request_id, Fallback.CLAIM_FAILED))

    def end_step(self, orders: Sequence[Order]) -> None:
        """The step's output may lead to a pin, so its KV must be in memory before it returns."""
        if any(isinstance(order, Grant) for order in orders):
            self.transports.fence()()

    def take_unpinned(self) -> set[str]:
        """The requests whose blocks vLLM may free: their grant has ended, and so has every read."""
        request_ids, still_read = set(), []
        for revocation, deadline in self._revoked:
            if self._grants.is_being_read(revocation.handoff_id):
                still_read.append((revocation, deadline))
                if time.monotonic() > deadline:
                    self._grants.interrupt_reads(revocation.handoff_id)
            elif revocation.pinned_request_id is not None:
                request_ids.add(revocation.pinned_request_id)
        self._revoked = still_read
        return request_ids

    def take_results(self) -> list[PullResult]:
        """The pulls that have ended since the last call."""
        return [self._results.get() for _ in range(self._results.qsize())]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._peers.close()
        self.transports.close()

    def _run(self, order: PullOrder, wait_for_device: Callable[[], None]) -> None:
        """Runs on a pull thread. It always reports, or vLLM would hold the blocks for good."""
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
        plans = order.plans[self._settings.rank]
        with self._peers.use(handoff) as peer:
            used = [peer.pull_blocks(handoff, plan, order.transports) for plan in plans]
            # vLLM caches the blocks as soon as this rank reports, so the owner's word comes first.
            confirmation = ConfirmPullRequest(
                handoff_id=handoff.id,
                secret=handoff.secret,
                claimant=order.claimant,
                rank=self._settings.rank,
                num_ranks=len(order.plans),
            )
            peer.owner.ConfirmPull(confirmation, timeout=self._settings.network.peer_timeout_s)
        return PullResult(
            order.request_id,
            size_bytes=self._cache.size_bytes(plans[0].destination, None, plans[0].part_tokens),
            transport=used[-1],
        )
