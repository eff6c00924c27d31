"""What each rank tells the scheduler at start-up, and the worker's description made from it."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import Layout, Worker
from kvrelay_worker.transports.base import Registration


@dataclass(frozen=True)
class RankInfo:
    """One rank's layout, and where its transports serve blocks."""

    layout: Layout
    # By transport, best first.
    registrations: dict[str, Registration]


def combine_ranks(ranks: Sequence[RankInfo]) -> Worker:
    """The fields of a worker that its ranks decide. Raises SetupError if they disagree."""
    layout = Layout()
    layout.CopyFrom(ranks[0].layout)
    size = layout.tensor_parallel_size
    stages = ranks[::size]  # The first rank of each pipeline stage.
    if any(rank.layout != stages[index // size].layout for index, rank in enumerate(ranks)):
        raise SetupError("the ranks' KV caches are laid out differently")
    layout.pages = _digest(stage.layout.pages + stage.layout.page_format for stage in stages)
    for name in {name for stage in stages for name in stage.layout.meaning}:
        values = [stage.layout.meaning.get(name, "none") for stage in stages]
        layout.meaning[name] = values[0] if len(set(values)) == 1 else "; ".join(values)
    if layout.speculative_method:
        layout.pages_without_drafter = _digest(s.layout.pages_without_drafter for s in stages)
    if any(not stage.layout.num_kv_heads for stage in stages):
        layout.num_kv_heads = 0
    layout.splits_by_token = all(stage.layout.splits_by_token for stage in stages)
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
