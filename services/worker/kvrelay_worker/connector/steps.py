"""What the scheduler's side and the ranks tell each other, with each engine step."""

from dataclasses import dataclass, field

from kvrelay.reasons import Fallback
from kvrelay.v1.fleet_pb2 import Handoff, Layout
from kvrelay_worker.plan import Plan
from kvrelay_worker.transports.base import Registration
from kvrelay_worker.transports.grants import Grant


@dataclass(frozen=True)
class RankInfo:
    """What a rank reports once, when its cache is registered."""

    layout: Layout
    transport: str
    registration: Registration


@dataclass(frozen=True)
class Revocation:
    handoff_id: str
    # The request whose blocks vLLM is holding. None if they were never pinned.
    pinned_request_id: str | None


@dataclass(frozen=True)
class PullOrder:
    request_id: str
    handoff: Handoff = field(repr=False)
    plan: Plan
    claimant: str


@dataclass(frozen=True)
class Orders:
    grants: list[Grant] = field(default_factory=list)
    revocations: list[Revocation] = field(default_factory=list)
    pulls: list[PullOrder] = field(default_factory=list)
    # Requests to report as failed loads at once: only a rank can tell vLLM that a load failed.
    doomed_request_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PullResult:
    """One rank's part of one pull."""

    request_id: str
    failure: Fallback | None = None
    size_bytes: int = 0
    duration_ms: float = 0


@dataclass(frozen=True)
class Progress:
    """What a rank has finished since it was last asked. Each request is reported once."""

    unpinned_request_ids: set[str] = field(default_factory=set)
    results: list[PullResult] = field(default_factory=list)
