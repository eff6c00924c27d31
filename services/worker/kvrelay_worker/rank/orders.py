"""What the scheduler's side and the ranks tell each other, with each engine step."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvrelay.errors import SetupError
from kvrelay.reasons import Fallback
from kvrelay.v1.fleet_pb2 import Handoff, Layout, Worker
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import Registration
from kvrelay_worker.transports.grants import Grant


@dataclass(frozen=True)
class RankInfo:
    """What a rank reports once, when its cache is registered."""

    layout: Layout
    # By transport, best first.
    registrations: dict[str, Registration]


def combine_ranks(ranks: Sequence[RankInfo]) -> Worker:
    """The fields of a worker that its ranks decide. Raises SetupError if they disagree."""
    layout = Layout()
    layout.CopyFrom(ranks[0].layout)
    size = layout.tensor_parallel_size
    if any(rank.layout != ranks[index - index % size].layout for index, rank in enumerate(ranks)):
        raise SetupError("the ranks' KV caches are laid out differently")
    stages = ranks[::size]
    layout.pages = _digest(stage.layout.pages + stage.layout.page_format for stage in stages)
    if any(not stage.layout.num_kv_heads for stage in stages):
        layout.num_kv_heads = 0
    layout.splits_by_token = all(stage.layout.splits_by_token for stage in stages)
    if rows := [r.rows for stage in stages for r in stage.registrations.values() if r.rows]:
        layout.rows = _digest(rows)
    names = [name for name in ranks[0].registrations if all(name in r.registrations for r in ranks)]
    registrations = [rank.registrations[name] for name in names for rank in ranks]
    return Worker(
        layout=layout,
        transports=names,
        data_endpoints=[r.endpoint for r in registrations if r.endpoint],
        npu_devices=[r.device for r in registrations if r.device],
    )


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@dataclass(frozen=True)
class Revocation:
    handoff_id: str
    # The request whose blocks vLLM is holding. None if they were never pinned.
    pinned_request_id: str | None


@dataclass(frozen=True)
class PullOrder:
    request_id: str
    handoff: Handoff = field(repr=False)
    # For each rank.
    plans: list[list[Plan]]
    # Those that both workers have, best first.
    transports: list[str]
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
    transport: str = ""


@dataclass(frozen=True)
class Progress:
    """What a rank has finished since it was last asked. Each request is reported once."""

    unpinned_request_ids: set[str] = field(default_factory=set)
    results: list[PullResult] = field(default_factory=list)
