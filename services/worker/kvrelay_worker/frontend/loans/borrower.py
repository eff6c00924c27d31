"""Gets the start of a prompt from a peer's prefix cache, for a worker about to compute it."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from kvrelay.fleet.reasons import FailedLoan, Fallback
from kvrelay.scheduling.pace import tokens_per_s
from kvrelay.v1.fleet_pb2 import Member, Origin
from kvrelay.v1.worker_pb2 import Lender, LoanTerms, PrefillPeer
from kvrelay_worker.frontend.peers.peer_health import PeerHealth
from kvrelay_worker.frontend.peers.prefill_client import PrefillClient, Prefilled, PullFailed
from kvrelay_worker.frontend.peers.prefill_stream import PrefillError
from kvrelay_worker.frontend.worker_status import FrontEndStatus

_MAX_ASKED = 2
# A lender has as long as computing the prompt would take, but at least this.
_MIN_WAIT_S = 5.0
_FAILURES = {
    Fallback.PREFILL_OVERLOADED: FailedLoan.LENDER_BUSY,
    Fallback.PREFILL_TIMEOUT: FailedLoan.LENDER_BUSY,
    Fallback.PREFILL_REFUSED: FailedLoan.NOT_CACHED,
}
# The fields of a PrefillRequest that KV depends on.
_PROMPT_FIELDS = "token_ids", "cache_salt", "adapter", "media"


def worth_asking(lenders: Iterable[Lender], num_tokens: int, min_tokens: float) -> list[Lender]:
    """The first few lenders that may have at least `min_tokens` of the prompt."""
    return [one for one in lenders if round(one.share * num_tokens) >= min_tokens][:_MAX_ASKED]


class Borrower:
    """Decides whether a loan pays, and asks the likeliest lenders for one."""

    def __init__(
        self,
        prefills: PrefillClient,
        status: FrontEndStatus,
        policy: str,
        member: Callable[[], Member],
    ) -> None:
        """`policy` is the value of --borrow, and `member` describes this worker."""
        self._prefills = prefills
        self._status = status
        self._policy = policy
        self._member = member
        self._lenders = PeerHealth()

    def min_tokens(self, must: bool = False) -> float:
        """The fewest tokens, beyond those cached here, worth a loan. Infinite if none would be."""
        member = self._member()
        policy = "always" if must else self._policy
        if not member.worker.lends or policy == "never":
            return math.inf
        measured = self._status.pull_timer.min_loan_tokens(tokens_per_s(member.status))
        return max(member.worker.layout.block_size, measured if policy == "auto" else 0)

    def lenders_with_self(self, others: Sequence[Lender], share: float) -> list[Lender]:
        """Whom prefill may borrow from: `others`, and this worker, which has `share` cached."""
        worker = self._member().worker
        if not worker.lends:
            return []
        peer = PrefillPeer(id=worker.id, incarnation=worker.incarnation, endpoint=worker.endpoint)
        return [*others, Lender(peer=peer, share=share, will_decode=True)]

    async def borrow(
        self,
        lenders: Sequence[Lender],
        fields: dict[str, Any],
        cached_tokens: int,
        origin: Origin,
        pull: Callable[[Prefilled], Awaitable[None]],
        must: bool = False,
    ) -> bool:
        """Runs `pull` on the first loan that it gets, and returns whether that worked.

        `fields` are the prompt's PrefillRequest. With `must`, it borrows whether or not that pays.
        """
        num_tokens = len(fields["token_ids"])
        min_tokens = cached_tokens + self.min_tokens(must)
        if min_tokens >= num_tokens:
            return False
        others = (one for one in lenders if one.peer.id != self._member().worker.id)
        usable = (one for one in others if not self._lenders.avoids(one.peer))
        for lender in worth_asking(usable, num_tokens, min_tokens):
            terms = LoanTerms(
                min_tokens=math.ceil(min_tokens), copy_is_spare=not lender.will_decode
            )
            asked = {name: fields[name] for name in _PROMPT_FIELDS}
            try:
                with self._lenders.watching(lender.peer):
                    await self._borrow_from(
                        lender.peer, asked | {"origin": origin, "loan": terms}, pull
                    )
                return True
            except PrefillError as error:
                self._status.count(_FAILURES.get(error.reason, FailedLoan.LENDER_UNREACHABLE))
            except PullFailed:  # The connector has counted it.
                break
        return False

    async def _borrow_from(
        self,
        peer: PrefillPeer,
        fields: dict[str, Any],
        pull: Callable[[Prefilled], Awaitable[None]],
    ) -> None:
        """Asks one peer for a loan, and runs `pull` on it. Raises PrefillError or PullFailed."""
        timer = self._status.pull_timer
        started_s = time.monotonic()
        compute_s = len(fields["token_ids"]) / (tokens_per_s(self._member().status) or math.inf)
        timeout_s = max(_MIN_WAIT_S, compute_s)
        async with AsyncExitStack() as stack:
            try:
                loan = await stack.enter_async_context(self._prefills.call(peer, fields, timeout_s))
            except PrefillError:
                timer.waited(time.monotonic() - started_s)
                raise
            timer.waited(time.monotonic() - started_s)
            if not loan.response.HasField("handoff"):
                raise PrefillError(Fallback.PREFILL_REFUSED, "it has too little of the prompt")
            await pull(loan)
