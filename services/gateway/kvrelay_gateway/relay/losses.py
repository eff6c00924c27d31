"""Counts the workers that one request has lost, to stop one that kills them. No I/O."""

from dataclasses import dataclass

from kvrelay.serving_api.limits import MAX_LOST_WORKERS
from kvrelay_gateway.routing.worker_view import WorkerView

# However far apart, and even of workers that live on: the request may be what breaks a connection
# that others share.
_MAX_LOSSES = 4


@dataclass(frozen=True)
class Attempt:
    """How far a request came on the decode worker that it then lost."""

    ran_s: float
    # From the first to the last event that was new to its client.
    streamed_s: float = 0
    # The prefill workers that it lost there, and after how long.
    lost_prefill_workers: int = 0
    prefilled_s: float = 0


@dataclass(frozen=True)
class _Loss:
    # How long the request had been there.
    after_s: float
    # Set if only its connection ended: the worker, and its count of connections until then.
    cut: tuple[WorkerView, int] | None = None

    @property
    def is_real(self) -> bool:
        """A worker whose connection ended counts only until it answers again."""
        return not self.cut or self.cut[0].connections == self.cut[1]


class Losses:
    def __init__(self, margin_s: float) -> None:
        """A request is cleared of a loss once it has gone on for `margin_s` beyond that point."""
        self._margin_s = margin_s
        # Those that it has not been cleared of, and their decode workers.
        self._recent: list[_Loss] = []
        self._lost_views: set[WorkerView] = set()
        self._total = 0

    @property
    def count(self) -> int:
        return sum(loss.is_real for loss in self._recent)

    def too_many(self) -> str | None:
        """What the request has lost, if it must fail for that."""
        if self.count >= MAX_LOST_WORKERS:
            return f"{MAX_LOST_WORKERS} workers"
        return f"{_MAX_LOSSES} connections" if self._total >= _MAX_LOSSES else None

    def is_sibling(self, view: WorkerView) -> bool:
        """Whether the worker dies with another that was lost, though it may not show yet."""
        domain = view.worker.failure_domain
        others = (lost for lost in self._lost_views if lost is not view)
        return bool(domain) and any(lost.worker.failure_domain == domain for lost in others)

    def note(self, view: WorkerView, attempt: Attempt, was_cut: bool) -> None:
        self._recent += [_Loss(attempt.prefilled_s)] * attempt.lost_prefill_workers
        self._recent = [loss for loss in self._recent if not self._clears(attempt, loss)]
        if not self._recent:
            self._lost_views.clear()
        if not self.is_sibling(view):
            self._recent.append(_Loss(attempt.ran_s, (view, view.connections) if was_cut else None))
            self._lost_views.add(view)
            self._total += 1

    def _clears(self, attempt: Attempt, loss: _Loss) -> bool:
        """An answer that is not streamed starts over, so only its time shows how far it came."""
        is_longer = attempt.ran_s >= 2 * loss.after_s + self._margin_s
        return is_longer or attempt.streamed_s >= self._margin_s
