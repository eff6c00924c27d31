"""A handoff's life on its claimant's side. No I/O: `lookup.py` and the ranks make its calls.

1. `expect`: a request has asked for a handoff, and waits in vLLM's queue.
2. `claimed` or `not_claimed`: the registry has answered. The digest and layout are checked.
   A request that brought the handoff's record with it does not wait for that answer.
3. `tokens_to_load`: vLLM learns how many tokens will come from outside its prefix cache.
4. `load`: vLLM has allocated their blocks. The copies are planned, and the ranks ordered to pull.
5. `report`: each rank has pulled and checked its part, or has failed.
   A failed read that cannot be stopped keeps its blocks in quarantine until `settled`.
6. `run`: vLLM computes the tokens that follow the handoff's.
7. `finish`: the request has ended. A pull that has not ended by now is abandoned.

A pull may begin ahead of the owner's pin. If that pin then never comes, the pull is abandoned and
counts as nothing: the front end is still waiting for the prefill, and learns there how it ended.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from kvrelay.fleet.pairing import mismatch, shared_transports
from kvrelay.fleet.reasons import Fallback, LocalPrefill
from kvrelay.v1.control_pb2 import PullOutcome, PullRequest
from kvrelay.v1.fleet_pb2 import Handoff, PullSummary, Worker, WorkerStatus
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.plan import PlanError, from_tables, num_ranks, plan_pull, positions
from kvrelay_worker.rank.orders import FailOrder, Order, PullOrder, PullResult

# Ended pulls are remembered for a while, since one of `n` children can reach the engine late.
_REMEMBERED_PULLS = 256


class State(Enum):
    """Where a pull stands. The last four are its endings."""

    CLAIMING = auto()
    CLAIMED = auto()
    PULLING = auto()
    PULLED = auto()
    FAILED = auto()
    NOT_NEEDED = auto()
    ABANDONED = auto()


class Event(Enum):
    CLAIM = auto()
    START = auto()
    CONFIRM = auto()
    FAIL = auto()
    SKIP = auto()
    ABANDON = auto()


MOVES = {
    (State.CLAIMING, Event.CLAIM): State.CLAIMED,
    (State.CLAIMING, Event.FAIL): State.FAILED,
    (State.CLAIMING, Event.SKIP): State.NOT_NEEDED,
    (State.CLAIMING, Event.ABANDON): State.ABANDONED,
    (State.CLAIMED, Event.START): State.PULLING,
    (State.CLAIMED, Event.FAIL): State.FAILED,
    (State.CLAIMED, Event.SKIP): State.NOT_NEEDED,
    (State.CLAIMED, Event.ABANDON): State.ABANDONED,
    (State.PULLING, Event.CONFIRM): State.PULLED,
    (State.PULLING, Event.FAIL): State.FAILED,
    (State.PULLING, Event.ABANDON): State.ABANDONED,
}
_LIVE = {state for state, _ in MOVES}


@dataclass(eq=False)
class Pull:
    """A handoff that this engine is taking. The `n` children of a request share one."""

    asked: PullRequest
    # Of this engine's own tokens. The owner's must be the same.
    digest: bytes
    # It needs the KV of the tokens from 0 up to this one.
    wanted_tokens: int
    # Set if the request is one of the `n` children that vLLM makes of a client's request.
    parent_id: str | None = None
    state: State = State.CLAIMING
    handoff: Handoff = field(default_factory=Handoff, repr=False)
    failure: Fallback | None = None
    cached_tokens: int = 0
    num_blocks: int = 0
    request_ids: set[str] = field(default_factory=set)
    # Requests that vLLM has given blocks once. If it asks again, they recompute.
    admitted_ids: set[str] = field(default_factory=set)
    # The child that pulls. The others wait until its blocks have entered the prefix cache.
    leader_id: str | None = None
    results: list[PullResult] = field(default_factory=list)

    @property
    def record(self) -> Handoff | None:
        """The record that came with the request. A proxy's request brings none."""
        return self.asked.record if self.asked.HasField("record") else None

    @property
    def is_ahead(self) -> bool:
        """Whether the owner was still computing when it made the record."""
        return self.record is not None and not self.record.block_tables

    @property
    def is_loan(self) -> bool:
        return self.asked.record.is_loan

    @property
    def is_void(self) -> bool:
        """Whether it began ahead of a pin that never came."""
        return self.is_ahead and self.state is State.ABANDONED

    def outcome(self) -> PullOutcome:
        """What the front end is told once it has ended."""
        return PullOutcome(
            handoff_id=self.asked.handoff_id,
            failure=self.failure or "",
            cached_tokens=self.cached_tokens,
            pull_ms=max((result.duration_ms for result in self.results), default=0),
            transport=self.results[0].transport if self.results else "",
            is_void=self.is_void,
        )


class PullListener(Protocol):
    """Hears when a pull starts and ends.

    It is called under the claimant's lock, from any thread, so it must not block.
    """

    def started(self, pull: Pull) -> None: ...

    def ended(self, pull: Pull) -> None: ...


class Claimant:
    """All of one engine's pulls. The network thread calls step 2 and `pin_lost`."""

    def __init__(self, worker: Worker, listener: PullListener, fails_unclaimed: bool) -> None:
        """With `fails_unclaimed`, a request whose claim fails ends as a failed load."""
        self._worker = worker
        self._fails_unclaimed = fails_unclaimed
        self._listener = listener
        self._lock = threading.Lock()
        self._by_request: dict[str, Pull] = {}
        self._live: dict[tuple[str, bytes], Pull] = {}
        self._ended: OrderedDict[tuple[str, bytes], Pull] = OrderedDict()
        self._orders: list[Order] = []
        self._counters = WorkerStatus()
        # How many blocks, by request. An entry can outlive its request and its pull.
        self._quarantined: dict[str, int] = {}

    def expect(self, request_id: str, wanted: Pull) -> None:
        """Notes that a request wants a pull. Requests for the same handoff share one."""
        key = wanted.asked.handoff_id, wanted.digest
        with self._lock:
            pull = self._live.get(key) or self._ended.get(key)
            # Only a sibling shares a pull that has ended. Any other request claims it again.
            if pull is None or (pull.state not in _LIVE and pull.parent_id != wanted.parent_id):
                pull = wanted
                self._live[key] = pull
                self._listener.started(pull)
                if pull.record:
                    self._accept(pull, pull.record)
            pull.request_ids.add(request_id)
            self._by_request[request_id] = pull

    def claimed(self, pull: Pull, handoff: Handoff) -> None:
        with self._lock:
            self._accept(pull, handoff)

    def not_claimed(self, pull: Pull, reason: Fallback | LocalPrefill) -> None:
        with self._lock:
            if isinstance(reason, Fallback):
                self._fail(pull, reason)
            else:
                self._skip(pull, reason)

    def pin_lost(self, pull: Pull) -> None:
        """Ends a waiting pull whose pin has ended. One that has begun finds that out itself."""
        with self._lock:
            if pull.state is State.CLAIMED and pull.is_ahead:
                self._move(pull, Event.ABANDON)
            elif pull.state is State.CLAIMED:
                self._fail(pull, Fallback.PIN_EXPIRED)

    def num_pulling(self) -> int:
        """How many requests wait for a pull that is running. Siblings wait for the same one."""
        with self._lock:
            running = (pull for pull in self._live.values() if pull.state is State.PULLING)
            return sum(len(pull.request_ids) for pull in running)

    def tokens_to_load(self, request_id: str, cached_tokens: int) -> int | None:
        """How many tokens the request will pull. None means that vLLM must ask again later.

        vLLM may ask often, so nothing changes here.
        """
        with self._lock:
            pull = self._by_request.get(request_id)
            if pull is None or request_id in pull.admitted_ids:
                return 0
            must_fail = pull.state is State.FAILED and self._fails_unclaimed
            if pull.state is State.CLAIMED or must_fail:
                return max(0, pull.wanted_tokens - cached_tokens)
            waits_for_leader = pull.leader_id and pull.state is not State.FAILED
            return None if pull.state is State.CLAIMING or waits_for_leader else 0

    def load(self, request_id: str, blocks: Blocks, num_tokens: int) -> None:
        """Orders the ranks to pull into the request's blocks, or to fail it if the pull has.

        `num_tokens` is what `tokens_to_load` returned, and `blocks` the whole block table.
        """
        with self._lock:
            pull = self._by_request[request_id]
            pull.admitted_ids.add(request_id)
            if pull.state is State.CLAIMED:
                self._start(pull, request_id, blocks, pull.wanted_tokens - num_tokens)
            if pull.state is State.FAILED:
                self._orders.append(FailOrder(request_id))

    def report(self, result: PullResult) -> Pull | None:
        """Takes one rank's result. Returns the pull if every rank has now succeeded."""
        with self._lock:
            if result.quarantined_blocks:
                self._quarantined[result.request_id] = result.quarantined_blocks
            pull = self._by_request.get(result.request_id)
            if pull is None or pull.state is not State.PULLING:
                return None
            pull.results.append(result)
            if len(pull.results) < num_ranks(self._worker.layout):
                return None
            if any(r.is_void for r in pull.results):
                self._move(pull, Event.ABANDON)
            elif failure := next((r.failure for r in pull.results if r.failure), None):
                self._fail(pull, failure)
            else:
                self._count_pull(pull)
                self._move(pull, Event.CONFIRM)
                return pull
            return None

    def settled(self, request_id: str) -> None:
        """Ends a request's quarantine: no rank writes to its blocks, and vLLM has been told."""
        with self._lock:
            self._quarantined.pop(request_id, None)

    def run(self, request_id: str, cached_tokens: int, preempted: bool) -> None:
        """Notes that vLLM is about to compute the request, which ends a pull not yet begun."""
        with self._lock:
            if (pull := self._by_request.get(request_id)) is None:
                return
            pull.admitted_ids.add(request_id)
            if pull.leader_id == request_id:
                pull.leader_id = None
            if pull.is_ahead and pull.state in _LIVE:
                self._move(pull, Event.ABANDON)  # It may lack the token that the owner will sample.
            elif preempted:
                self._count_local(pull, LocalPrefill.PREEMPTED)
            elif (pull.state, Event.SKIP) in MOVES:
                pull.cached_tokens = cached_tokens
                self._skip(pull, LocalPrefill.CACHED_PROMPT)

    def finish(self, request_id: str) -> None:
        """Forgets a request that has ended, and abandons a pull that depended on it.

        Call it after `report` has had the same step's results.
        """
        with self._lock:
            if (pull := self._by_request.pop(request_id, None)) is None:
                return
            pull.request_ids.remove(request_id)
            if pull.leader_id == request_id or not pull.request_ids:
                pull.leader_id = None
                self._move(pull, Event.ABANDON)

    def count_local(self, reason: LocalPrefill) -> None:
        with self._lock:
            self._counters.local_prefills[reason] += 1

    def take_orders(self) -> list[Order]:
        with self._lock:
            orders = self._orders
            self._orders = []
            return orders

    def counters(self) -> WorkerStatus:
        with self._lock:
            self._counters.quarantined_blocks = sum(self._quarantined.values())
            return WorkerStatus.FromString(self._counters.SerializeToString())

    def _accept(self, pull: Pull, handoff: Handoff) -> None:
        """Takes the handoff's record, if its digest and layout suit this engine."""
        if handoff.digest != pull.digest:
            self._fail(pull, Fallback.IDENTITY_MISMATCH)
        elif mismatch(handoff.owner, self._worker):
            self._fail(pull, Fallback.LAYOUT_MISMATCH)
        else:
            pull.handoff = handoff
            self._move(pull, Event.CLAIM)

    def _start(self, pull: Pull, request_id: str, blocks: Blocks, cached_tokens: int) -> None:
        """Plans the copies, and orders the ranks to make them."""
        handoff = pull.handoff
        source = from_tables(handoff.block_tables)
        tokens = range(cached_tokens, pull.wanted_tokens)
        is_ahead = pull.is_ahead
        if is_ahead:
            source = positions(handoff.owner.layout, handoff.num_tokens)
        try:
            plans = plan_pull(handoff.owner.layout, source, self._worker.layout, blocks, tokens)
        except PlanError:
            self._fail(pull, Fallback.LAYOUT_MISMATCH)
            return
        pull.leader_id = request_id
        pull.cached_tokens = cached_tokens
        pull.num_blocks = plans[0][0].num_blocks
        transports = shared_transports(handoff.owner, self._worker)
        self._orders.append(PullOrder(request_id, handoff, plans, transports, is_ahead))
        self._move(pull, Event.START)

    def _count_local(self, pull: Pull, reason: LocalPrefill) -> None:
        if not pull.is_loan:  # A borrower was going to compute the prompt anyway.
            self._counters.local_prefills[reason] += 1

    def _count_pull(self, pull: Pull) -> None:
        if pull.is_loan:
            self._counters.borrowed_blocks += pull.num_blocks
            return
        summary = PullSummary(
            prefill_worker_id=pull.handoff.owner.id,
            transport="+".join(sorted({result.transport for result in pull.results})),
            blocks=pull.num_blocks,
            size_bytes=sum(result.size_bytes for result in pull.results),
            duration_ms=max(result.duration_ms for result in pull.results),
        )
        self._counters.pulls += 1
        self._counters.pulled_blocks += summary.blocks
        self._counters.pulled_ahead_blocks += min(result.ahead_blocks for result in pull.results)
        self._counters.pulled_bytes += summary.size_bytes
        self._counters.transport_bytes[summary.transport] += summary.size_bytes
        self._counters.last_pull.CopyFrom(summary)

    def _skip(self, pull: Pull, reason: LocalPrefill) -> None:
        if (pull.state, Event.SKIP) in MOVES:
            self._count_local(pull, reason)
            self._move(pull, Event.SKIP)

    def _fail(self, pull: Pull, failure: Fallback) -> None:
        if pull.state in _LIVE:
            pull.failure = failure
            counts = self._counters.failed_loans if pull.is_loan else self._counters.fallbacks
            counts[failure] += 1
            self._move(pull, Event.FAIL)

    def _move(self, pull: Pull, event: Event) -> None:
        """Makes every change of a pull's state. An event that is not in MOVES is ignored."""
        before = pull.state
        pull.state = MOVES.get((before, event), before)
        if before in _LIVE and pull.state not in _LIVE:
            key = pull.asked.handoff_id, pull.digest
            del self._live[key]
            if pull.parent_id:
                self._ended[key] = pull
            if len(self._ended) > _REMEMBERED_PULLS:
                self._ended.popitem(last=False)
            self._listener.ended(pull)
