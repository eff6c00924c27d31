"""Scorers rate a worker for a prompt from 0 to 1, and a policy weighs their scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.worker_view import WorkerView

# Gives a score for each of the candidates.
Scorer = Callable[[Prefix, Sequence[WorkerView]], list[float]]
Weights = Sequence[tuple[Scorer, float]]

# A full cache hit is worth a wait behind this many requests, or prompts of the same length:
# computing a prompt again holds up all that come after it, too.
_PATIENCE = 4
# A cache with at least this share free is not short of room.
_AMPLE = 0.25


def cached(prefix: Prefix, workers: Sequence[WorkerView]) -> list[float]:
    """Scores each worker by the share of the prompt that it probably has cached."""
    return [w.cached_tokens(prefix) / prefix.num_tokens for w in workers]


def few_requests(prefix: Prefix, workers: Sequence[WorkerView]) -> list[float]:
    """Scores each worker by how near its count of requests is to the lowest."""
    return _near_the_least([w.load for w in workers], _PATIENCE)


def short_queue(prefix: Prefix, workers: Sequence[WorkerView]) -> list[float]:
    """Scores each worker by how near its count of queued tokens is to the lowest."""
    return _near_the_least([w.queued_tokens for w in workers], _PATIENCE * prefix.num_tokens)


def free_kv(prefix: Prefix, workers: Sequence[WorkerView]) -> list[float]:
    """Scores each worker by how much of its KV cache would be free after this prompt."""
    shares = (
        (w.free_tokens - prefix.num_tokens) / w.total_tokens if w.total_tokens else 1
        for w in workers
    )
    return [min(1, max(0, share / _AMPLE)) for share in shares]


def _near_the_least(amounts: list[int], slack: int) -> list[float]:
    """Scores the least amount 1, and one that is `slack` above 1.25 times the least 0.5."""
    least = min(amounts)
    scale = slack + least / 4
    return [scale / (scale + amount - least) for amount in amounts]


@dataclass(frozen=True)
class Policy:
    """The scorers, and their weights, that rank the workers of each role."""

    decode: Weights
    prefill: Weights


POLICIES = {
    "cache-aware": Policy(
        [(cached, 1), (few_requests, 2), (free_kv, 2)], [(cached, 1), (short_queue, 2)]
    ),
    "least-loaded": Policy([(few_requests, 1)], [(few_requests, 1)]),
    "round-robin": Policy([], []),
}
DEFAULT_POLICY = "cache-aware"


def best_first(weights: Weights, prefix: Prefix, workers: list[WorkerView]) -> list[WorkerView]:
    """Sorts workers by their weighted scores. A tie goes to the one picked longest ago."""
    if len(workers) < 2:
        return workers
    totals = dict.fromkeys(workers, 0.0)
    for scorer, weight in weights:
        for worker, score in zip(workers, scorer(prefix, workers), strict=True):
            totals[worker] += weight * score
    return sorted(workers, key=lambda w: (w.health, -totals[w], w.picked_at))
