"""Ranks workers for a prompt, by the costs in `kvrelay.scheduling.placement`. No I/O."""

from kvrelay.scheduling import placement
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.worker_view import WorkerView

# A cache that would have less than this share free is short of room.
_MIN_FREE_SHARE = 0.1


def for_prefill(prefix: Prefix, workers: list[WorkerView]) -> list[WorkerView]:
    """Prefill workers, best first. A tie goes to the one picked longest ago."""
    if len(workers) < 2:
        return workers
    rates = _rates(workers)
    return sorted(workers, key=lambda w: (w.health, _cost(w, prefix) / rates[w], w.picked_at))


def for_decode(prefix: Prefix, workers: list[WorkerView], computes: bool) -> list[WorkerView]:
    """Decode workers, best first: to compute the prompt themselves, or else to pull it."""
    if len(workers) < 2:
        return workers
    fewest = min(worker.load for worker in workers)
    rates = _rates(workers) if computes else {}

    def key(worker: WorkerView) -> tuple[float, ...]:
        cached = placement.useful_cached_tokens(
            worker.cached_tokens(prefix), prefix.num_tokens, worker.load, fewest
        )
        queued = worker.queued_tokens if computes else 0
        cost = placement.cost_tokens(queued, prefix.num_tokens - cached) / rates.get(worker, 1)
        spare_tokens = worker.free_tokens - prefix.num_tokens
        is_short = worker.total_tokens > 0 and spare_tokens < _MIN_FREE_SHARE * worker.total_tokens
        return worker.health, is_short, cost, worker.load, worker.picked_at

    return sorted(workers, key=key)


def has_short_queue(prefill: WorkerView) -> bool:
    return placement.is_queue_short(
        prefill.queued_tokens, prefill.tokens_per_s, prefill.ttft_goal_s
    )


def is_sooner_in_place(prefix: Prefix, decode: WorkerView, prefill: WorkerView) -> bool:
    """Only a worker that paces its own engine can compute a prompt and not stall its streams."""
    if decode.worker.needs_prefill_worker or not decode.member.status.HasField("pace"):
        return False
    return placement.is_sooner_in_place(
        _cost(decode, prefix), decode.tokens_per_s, _cost(prefill, prefix), prefill.tokens_per_s
    )


def _cost(worker: WorkerView, prefix: Prefix) -> float:
    uncached = prefix.num_tokens - worker.cached_tokens(prefix)
    return placement.cost_tokens(worker.queued_tokens, uncached)


def _rates(workers: list[WorkerView]) -> dict[WorkerView, float]:
    best = max(worker.lone_tokens_per_s for worker in workers)
    return {w: placement.rate_among_peers(w.lone_tokens_per_s, w.load, best) for w in workers}
