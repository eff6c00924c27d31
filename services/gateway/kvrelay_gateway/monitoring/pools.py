"""How busy each model's prefill and decode workers are now. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL
from kvrelay_gateway.routing.worker_view import WorkerView


@dataclass
class Pools:
    """The load on one model's prefill and decode workers."""

    # This gateway's requests alone, so that the gateways' counts add up.
    held: int = 0
    waiting: float = 0
    # The whole fleet's requests, and its decode workers' blocks.
    prefill_requests: int = 0
    decode_requests: int = 0
    total_blocks: int = 0
    free_blocks: int = 0

    @property
    def num_waiting(self) -> int:
        """How many requests wait for their prefill, or for a place in a decode engine's batch."""
        return min(self.held, round(self.waiting))

    @property
    def cache_usage(self) -> float:
        return 1 - self.free_blocks / self.total_blocks if self.total_blocks else 0


def pools_by_model(views: Iterable[WorkerView]) -> dict[str, Pools]:
    models: dict[str, Pools] = defaultdict(Pools)
    for view in views:
        pools = models[model_of(view.worker)]
        status = view.member.status
        if view.role == ROLE_PREFILL:
            pools.waiting += view.in_flight
            pools.prefill_requests += view.load
        else:
            pools.held += view.in_flight
            # A worker counts all gateways' waiting sequences together, so take this one's share.
            pools.waiting += status.waiting_sequences * view.in_flight / max(1, view.load)
            pools.decode_requests += view.load
            pools.total_blocks += status.total_blocks
            pools.free_blocks += status.free_blocks
    return models
