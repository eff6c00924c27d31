"""One rank of an engine: it serves the blocks of its own handoffs, and pulls those of others."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvrelay.fleet.reasons import Fallback
from kvrelay.telemetry import logs
from kvrelay_worker.kv.cache import Cache, Fence, no_wait
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.rank.orders import (
    FailOrder,
    Order,
    PullOrder,
    PullResult,
    ReceiptOrder,
    Revocation,
    Settlement,
)
from kvrelay_worker.rank.peers import Peers
from kvrelay_worker.rank.pull_ahead import NeverPinned, Rest, pull_until_pinned
from kvrelay_worker.rank.pull_threads import PullThreads
from kvrelay_worker.rank.step_fences import StepFences
from kvrelay_worker.transports import Transports
from kvrelay_worker.transports.base import PullError, RankSettings, StillWriting
from kvrelay_worker.transports.grants import Grant, Grants
from kvrelay_worker.transports.pull_queue import QueuedPull

log = logging.getLogger(__name__)

# A pin can end before the thread of its last read has noted that read's end. Interrupting that
# one would only cost a kept connection.
_READ_GRACE_S = 0.25
# The caches of closed ranks that a stalled read may still write to. An offline program that has
# dropped its `LLM` would otherwise use that memory for something else.
_KEPT_UNTIL_EXIT: list[object] = []


class Rank:
    """Carries out the scheduler's orders, and reports how they end.

    vLLM calls the public methods on the model's thread, so none waits for a peer or the device.
    """

    def __init__(
        self,
        names: Sequence[str],
        settings: RankSettings,
        cache: Cache,
        gets_idle_blocks: bool = False,
        on_result: Callable[[], None] = lambda: None,
        memory: object = None,
    ) -> None:
        """With `gets_idle_blocks`, no step that may still run uses a block that vLLM hands out.

        `on_result` is called on a pull's thread, once `take_results` has its result. `memory`
        is what the cache's addresses lie in, and is kept for as long as a read may write to it.
        """
        self._memory = memory
        self._on_result = on_result
        self._cache = cache
        self._gets_idle_blocks = gets_idle_blocks
        self._fences = StepFences(cache)
        self._settings = settings
        self._grants = Grants()
        self.transports = Transports(
            names, settings, cache, self._grants if settings.serves_blocks else None
        )
        # Each revoked grant, with the time after which its reads are interrupted.
        self._revoked: list[tuple[Revocation, float]] = []
        self._peers = Peers(self.transports, settings.network)
        self._threads = PullThreads()
        self._results: queue.SimpleQueue[PullResult] = queue.SimpleQueue()
        # By request, whether its failed read has ended. Pull threads add, and the model's removes.
        self._quarantine: dict[str, Callable[[], bool]] = {}
        # The reported results that vLLM has yet to act on.
        self._unsettled: list[PullResult] = []
        self._receipts: list[int] = []
        self._closing = threading.Event()

    def start_step(self, orders: Sequence[Order]) -> None:
        for order in orders:
            match order:
                case Grant():
                    fences = self._fences
                    fence = fences.current() if order.is_being_written else fences.earlier
                    self._grants.grant(order, fence)
                case Settlement():
                    self._grants.settle(order.handoff_id, order.blocks)
                case Revocation():
                    self._grants.revoke(order.handoff_id)
                    self._revoked.append((order, time.monotonic() + _READ_GRACE_S))
                case PullOrder():
                    self._start_pull(order)
                case FailOrder():
                    self._results.put(PullResult(order.request_id, Fallback.CLAIM_FAILED))
                case ReceiptOrder():
                    self._receipts.append(order.number)

    def end_step(self) -> None:
        self._fences.end_step()

    def has_news(self) -> bool:
        """Whether a pin or a pull may have ended. In most steps, none has."""
        return bool(self._revoked or self._unsettled or self._results.qsize())

    def take_receipts(self) -> list[int]:
        receipts = self._receipts
        self._receipts = []
        return receipts

    def take_unpinned(self) -> set[str]:
        """The requests whose blocks vLLM may free: their grant has ended, and so has every read."""
        request_ids = set()
        still_read = []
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
        """The pulls that have succeeded or failed since the last call."""
        results = [self._results.get() for _ in range(self._results.qsize())]
        self._unsettled += results
        return results

    def take_settled(self) -> list[PullResult]:
        """The results taken so far whose blocks nothing writes to, so that vLLM may have them."""
        settled = []
        unsettled = []
        for result in self._unsettled:
            has_ended = self._quarantine.get(result.request_id)
            if has_ended and not has_ended():
                unsettled.append(result)
                continue
            if self._quarantine.pop(result.request_id, None):
                log.info("a failed read has ended, so its blocks are in use again")
            settled.append(result)
        self._unsettled = unsettled
        return settled

    def close(self) -> None:
        self._closing.set()
        self._threads.close()
        self._peers.close()
        self.transports.close()
        if self._quarantine:
            _KEPT_UNTIL_EXIT.append(self._memory)

    def _start_pull(self, order: PullOrder) -> None:
        # An earlier step may still be using the blocks, for their last request. This one is not.
        fence = no_wait if self._gets_idle_blocks else self._fences.earlier
        run = functools.partial(self._run, order, fence)
        # A pull ahead mostly waits for its owner, so it must not take an ordinary one's thread.
        pool = order.handoff.owner.incarnation
        if order.is_ahead:
            pool += " ahead"
        try:
            self._threads.submit(pool, run)
        except PullError as error:
            self._results.put(self._failed(order, error))

    def _run(self, order: PullOrder, wait_for_device: Fence, queued: QueuedPull) -> None:
        """Runs a pull, on a pull thread. It always reports, or vLLM would keep the blocks."""
        owner_id = order.handoff.owner.id
        started = time.perf_counter()
        logs.REQUEST_ID.set(order.handoff.origin.request_id)
        result = PullResult(order.request_id, Fallback.PULL_FAILED)
        try:
            with queued:
                wait_for_device()
                result = self._pull(order)
        except PullError as error:
            result = self._failed(order, error)
        except NeverPinned as why:
            log.info("gave up pulling ahead from %s: %s", owner_id, why)
            result = replace(result, is_void=True)
        except Exception:
            log.exception("a pull from %s failed", owner_id)
        self._results.put(replace(result, duration_ms=(time.perf_counter() - started) * 1000))
        self._on_result()

    def _failed(self, order: PullOrder, error: PullError) -> PullResult:
        """The result of a failed pull. Quarantines its blocks if the read may still write."""
        log.warning("a pull from %s failed: %s", order.handoff.owner.id, error)
        if not isinstance(error, StillWriting):
            return PullResult(order.request_id, error.reason)
        num_blocks = self._count_blocks(order.plans[self._settings.rank])
        log.warning("its read may still write, so %d blocks are kept out of use", num_blocks)
        self._quarantine[order.request_id] = error.has_ended
        return PullResult(order.request_id, error.reason, quarantined_blocks=num_blocks)

    def _pull(self, order: PullOrder) -> PullResult:
        handoff = order.handoff
        plans = [plan for plan in order.plans[self._settings.rank] if self._cache.views(plan.share)]
        with self._peers.use(handoff) as peer:
            peer.greet()
            rest = Rest(plans)
            if order.is_ahead:
                rest = pull_until_pinned(peer, order, plans, self._settings, self._closing)
            used = [peer.pull_blocks(handoff, plan, order.transports) for plan in rest.plans]
        return PullResult(
            order.request_id,
            size_bytes=sum(map(self.transports.size_bytes, plans)),
            transport=used[-1],
            ahead_blocks=plans[0].num_blocks - rest.plans[0].num_blocks,
            next_token=rest.next_token,
        )

    def _count_blocks(self, plans: list[Plan]) -> int:
        """How many blocks the plans write to. Their ids may name parts of blocks."""
        return len(
            {
                part // count
                for plan in plans
                for group, count in self._cache.parts_per_block(plan.share).items()
                for part in plan.destination[group]
            }
        )
