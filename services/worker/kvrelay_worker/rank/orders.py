"""The orders that the scheduler sends its ranks with an engine step, and what they report back."""

from dataclasses import dataclass, field

from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.grants import Grant


@dataclass(frozen=True)
class Revocation:
    """Ends a Grant: stop serving the handoff's blocks."""

    handoff_id: str
    # The request whose blocks vLLM is holding. None if they were never pinned.
    pinned_request_id: str | None


@dataclass(frozen=True)
class Settlement:
    """Follows a Grant: no step after this one will write to these of its blocks."""

    handoff_id: str
    blocks: Blocks


@dataclass(frozen=True)
class PullOrder:
    """Copy a handoff's KV into the request's blocks."""

    request_id: str
    handoff: Handoff = field(repr=False)
    # For each of this engine's ranks, a plan for each owner rank that it reads from.
    plans: list[list[Plan]]
    # The transports that both workers have, in order of preference.
    transports: list[str]
    # The owner is still computing, so the plans name its blocks by position. See `pull_ahead.py`.
    is_ahead: bool = False


@dataclass(frozen=True)
class FailOrder:
    """Report at once that the request's load failed. Only a rank can tell vLLM that."""

    request_id: str


@dataclass(frozen=True)
class ReceiptOrder:
    """Report this number with the step's output, to show that the rank has its other orders."""

    number: int


Order = Grant | Settlement | Revocation | PullOrder | FailOrder | ReceiptOrder


@dataclass(frozen=True)
class PullResult:
    """How one rank's part of a pull ended."""

    request_id: str
    failure: Fallback | None = None
    size_bytes: int = 0
    duration_ms: float = 0
    transport: str = ""
    # The blocks that a failed read may still write to. If there are any, vLLM must keep the
    # request's blocks until `Rank.take_settled` names it.
    quarantined_blocks: int = 0
    # The rest is for a pull ahead of the pin. It is void if it failed for want of that pin.
    is_void: bool = False
    ahead_blocks: int = 0
    next_token: int = 0
