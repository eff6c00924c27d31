"""A handoff's life on its owner's side. No I/O: `publisher.py` makes and answers its calls.

1. `expect`: a request has asked for its blocks to be pinned, and vLLM begins to compute it.
2. `grant`: the ranks are told which blocks they may serve. If the prompt takes several steps,
   `advance` notes each chunk that is done, for a claimant that pulls ahead by `progress`.
3. `finish`: vLLM has computed it. The blocks are pinned, and the handoff is published.
4. `renew`: the claimant keeps the pin alive while it waits and pulls, up to a limit.
5. `pulled`, `release`, `cancel` or `expire`: the pin ends, and the ranks stop serving it.
6. `freed`: no rank is still being read, and vLLM has the blocks back.

A loan takes steps 1 to 3 at once, for blocks that the prefix cache holds. A running request that
is moving to another worker takes them with its last engine step.
"""

import hmac
import itertools
import math
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from kvrelay.v1.fleet_pb2 import Origin
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.rank.orders import Order, Revocation, Settlement
from kvrelay_worker.transports.grants import Grant

# No renewal keeps a pin beyond the longer of these, since its claimant may itself be waiting for
# those blocks to be freed.
_MAX_PIN_S = 300.0
_MAX_PIN_LEASES = 10


class State(Enum):
    """Where a pin stands. The last four are its endings."""

    COMPUTING = auto()
    PINNED = auto()
    CANCELLED = auto()
    PULLED = auto()
    RELEASED = auto()
    EXPIRED = auto()


class Event(Enum):
    PIN = auto()
    PULL = auto()
    RELEASE = auto()
    TIMEOUT = auto()


# Nothing leads back to PINNED, so no grant follows the revocation that ends a pin.
MOVES = {
    (State.COMPUTING, Event.PIN): State.PINNED,
    (State.COMPUTING, Event.RELEASE): State.CANCELLED,
    (State.PINNED, Event.PULL): State.PULLED,
    (State.PINNED, Event.RELEASE): State.RELEASED,
    (State.PINNED, Event.TIMEOUT): State.EXPIRED,
}


@dataclass(eq=False)
class Pin:
    """The blocks of a sequence's first tokens, kept from reuse until a peer has pulled them."""

    request_id: str
    handoff_id: str
    digest: bytes
    num_tokens: int
    origin: Origin = field(default_factory=Origin)
    # Set if the request is one of the `n` children that vLLM makes of a client's request.
    parent_id: str | None = None
    is_loan: bool = False
    # This worker's front end will end it, so its claimant need not.
    is_held: bool = False
    # Once they are pulled, the blocks from this token on are the first to be evicted.
    spare_from: int | None = None
    # How long it lasts unless it is renewed. The owner's own lease is the most.
    lease_s: float = math.inf
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    state: State = State.COMPUTING
    # Empty until it is pinned.
    blocks: Blocks = ()
    # Before that, the blocks that will not change any more. None if no one may pull ahead.
    computed: Blocks | None = None
    # What the engine sampled after the prompt.
    next_token: int = 0
    # When it expires, and the latest that renewals can make that.
    deadline: float = 0
    last_deadline: float = 0
    pinned_at_unix_ms: int = 0


@dataclass(frozen=True)
class Progress:
    """The blocks that a claimant may read now."""

    blocks: Blocks
    is_pinned: bool = False
    next_token: int = 0


class PinListener(Protocol):
    """Hears of each change to a pin.

    It is called under the owner's lock, from any thread, so it must not block.
    """

    def progressed(self, pin: Pin) -> None:
        """`Owner.progress` has a new answer for it."""

    def pinned(self, pin: Pin) -> None: ...

    def unpinned(self, pin: Pin) -> None: ...


class Owner:
    """All of one engine's pins. The network thread calls `progress`, and steps 4 and 5."""

    def __init__(
        self, lease_s: float, clock: Callable[[], float], listener: PinListener, max_blocks: int
    ) -> None:
        self._max_blocks = max_blocks
        # For each pinned block, how many pins hold it. Prompts with one prefix share blocks.
        self._holders: Counter[int] = Counter()
        self._lease_s = lease_s
        self._clock = clock
        self._listener = listener
        self._lock = threading.Lock()
        self._by_request: dict[str, Pin] = {}
        self._by_handoff: dict[str, Pin] = {}
        self._orders: list[Order] = []

    def expect(self, pin: Pin) -> None:
        """Notes a pin to come, for a request that vLLM has yet to compute."""
        pin.lease_s = min(pin.lease_s, self._lease_s)
        with self._lock:
            self._by_request[pin.request_id] = pin
            self._by_handoff[pin.handoff_id] = pin

    def is_computing(self, request_id: str) -> bool:
        pin = self._by_request.get(request_id)
        return pin is not None and pin.state is State.COMPUTING

    def grant(self, request_id: str, blocks: Blocks, is_being_written: bool = True) -> None:
        """Tells the ranks of the blocks with the step that computes them, ahead of the pin.

        The step after the pin may start only after the first read arrives. A claimant reads no
        block sooner than the pin or `progress` names it.
        """
        with self._lock:
            pin = self._by_request[request_id]
            if pin.state is State.COMPUTING:
                self._orders.append(Grant(pin.handoff_id, pin.secret, blocks, is_being_written))

    def settle(self, request_id: str, blocks: Blocks) -> None:
        """Tells the ranks, after the step's grant, which blocks that step completes."""
        with self._lock:
            self._orders.append(Settlement(self._by_request[request_id].handoff_id, blocks))

    def advance(self, request_id: str, computed: Blocks) -> None:
        """Offers these blocks to a claimant that pulls ahead, once every rank serves them."""
        with self._lock:
            pin = self._by_request.get(request_id)
            if pin and pin.computed is not None:
                pin.computed = computed
                self._listener.progressed(pin)

    def preempted(self, request_id: str) -> None:
        """Voids what was pulled ahead, since vLLM has taken the blocks back. A pin may yet come."""
        with self._lock:
            pin = self._by_request[request_id]
            pin.computed = None
            self._orders.append(Revocation(pin.handoff_id, None))
            self._listener.progressed(pin)

    def progress(self, handoff_id: str, secret: bytes) -> Progress | None:
        """What a claimant that pulls ahead may read now.

        None unless the request has held the blocks of every earlier answer ever since.
        """
        with self._lock:
            pin = self._by_handoff.get(handoff_id)
            if not pin or pin.computed is None or not hmac.compare_digest(pin.secret, secret):
                return None
            if pin.state is State.PINNED:
                return Progress(pin.blocks, is_pinned=True, next_token=pin.next_token)
            return Progress(pin.computed) if pin.state is State.COMPUTING else None

    def finish(self, request_id: str, blocks: Blocks | None, next_token: int = 0) -> Pin | None:
        """Pins the blocks if they fit under the cap. They are None if the request was aborted."""
        with self._lock:
            pin = self._by_request.get(request_id)
            if pin is None:
                return None
            if not (blocks and pin.state is State.COMPUTING and self._fits(blocks)):
                self._move(pin, Event.RELEASE)
                self._forget(pin)
                return None
            # A proxy passes `n` on to prefill, and hears only of the last child's handoff.
            for sibling in self._by_request.values() if pin.parent_id else ():
                if sibling.parent_id == pin.parent_id and sibling.state is State.PINNED:
                    self._move(sibling, Event.RELEASE)
            pin.blocks = blocks
            pin.deadline = self._clock() + pin.lease_s
            pin.last_deadline = self._clock() + max(_MAX_PIN_S, _MAX_PIN_LEASES * self._lease_s)
            pin.next_token = next_token
            self._holders.update(itertools.chain(*blocks))
            self._move(pin, Event.PIN)
            return pin

    def renew(self, handoff_id: str, secret: bytes) -> bool:
        """Extends a pin's lease. Returns whether the handoff is pinned, or may yet be."""
        with self._lock:
            if pin := self._pinned(handoff_id, secret):
                pin.deadline = min(self._clock() + pin.lease_s, pin.last_deadline)
                return True
            pin = self._by_handoff.get(handoff_id)
            return pin is not None and pin.state is State.COMPUTING

    def release(self, handoff_id: str, secret: bytes, was_pulled: bool = False) -> None:
        """Ends a pin for its claimant."""
        with self._lock:
            if pin := self._pinned(handoff_id, secret):
                self._move(pin, Event.PULL if was_pulled else Event.RELEASE)

    def cancel(self, handoff_id: str) -> None:
        """Ends a handoff that this worker no longer wants, whether it is pinned yet or not."""
        with self._lock:
            if pin := self._by_handoff.get(handoff_id):
                self._move(pin, Event.RELEASE)

    def pulled(self, handoff_id: str) -> None:
        """Ends a held pin, whose claimant has told this worker's front end of a whole pull."""
        with self._lock:
            if pin := self._by_handoff.get(handoff_id):
                self._move(pin, Event.PULL)

    def cancel_newest(self) -> Pin | None:
        """Frees blocks by ending the newest pin, whose claimant has waited least."""
        with self._lock:
            pins = (pin for pin in self._by_request.values() if pin.state is State.PINNED)
            if pin := max(pins, key=lambda pin: pin.last_deadline, default=None):
                self._move(pin, Event.RELEASE)
            return pin

    def is_unpinning(self) -> bool:
        """Whether a pin has ended whose blocks vLLM does not have back yet."""
        with self._lock:
            return any(
                pin.blocks and pin.state is not State.PINNED for pin in self._by_request.values()
            )

    def expire(self) -> None:
        """Ends the pins whose leases have run out."""
        with self._lock:
            now = self._clock()
            for pin in self._by_request.values():
                if pin.deadline <= now:
                    self._move(pin, Event.TIMEOUT)

    def freed(self, request_id: str) -> Pin | None:
        """Forgets and returns a request's pin, once vLLM has its blocks back."""
        with self._lock:
            if pin := self._by_request.get(request_id):
                self._forget(pin)
            return pin

    def take_orders(self) -> list[Order]:
        with self._lock:
            orders = self._orders
            self._orders = []
            return orders

    def pinned_blocks(self) -> int:
        """How many blocks pins hold. Each counts until vLLM frees it, a step after its pin ends."""
        with self._lock:
            return self._holders.total()

    def _fits(self, blocks: Blocks) -> bool:
        """Whether pinning these blocks stays under the cap.

        A first pin always fits, or a prompt that the pool can hold might never be handed off.
        """
        new = {block for block in itertools.chain(*blocks) if block not in self._holders}
        if not self._holders or not new:
            return True
        return len(self._holders) + len(new) <= self._max_blocks

    def _pinned(self, handoff_id: str, secret: bytes) -> Pin | None:
        pin = self._by_handoff.get(handoff_id)
        if pin and pin.state is State.PINNED and hmac.compare_digest(pin.secret, secret):
            return pin
        return None

    def _move(self, pin: Pin, event: Event) -> None:
        """Makes every change of a pin's state. An event that is not in MOVES is ignored."""
        before = pin.state
        pin.state = MOVES.get((before, event), before)
        if pin.state is before:
            return
        if before is State.COMPUTING and pin.computed is not None:
            self._listener.progressed(pin)
        if pin.state is State.PINNED:
            self._listener.pinned(pin)
        elif before is State.PINNED:
            self._orders.append(Revocation(pin.handoff_id, pin.request_id))
            self._listener.unpinned(pin)
        else:
            self._orders.append(Revocation(pin.handoff_id, None))

    def _forget(self, pin: Pin) -> None:
        del self._by_request[pin.request_id], self._by_handoff[pin.handoff_id]
        for block in itertools.chain(*pin.blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
