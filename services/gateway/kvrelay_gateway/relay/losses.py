"""Counts the workers that one request has lost, to stop a request that crashes them. No I/O."""

from dataclasses import dataclass

from kvrelay.serving_api.limits import MAX_LOST_WORKERS
from kvrelay_gateway.routing.worker_view import WorkerView

# The most losses in a request's whole life, even of workers that turn out to live on: the request
# may be what breaks a connection that others share.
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
    disconnected: WorkerView | None = None
    connections: int = 0

    @property
    def is_real(self) -> bool:
        """Whether the worker may be dead. One whose connection ended is not, once it answers."""
        return self.disconnected is None or self.disconnected.connections == self.connections


class Losses:
    """The worker failures that one request may have caused."""

    def __init__(self, margin_s: float) -> None:
        """A request is cleared of a loss once it has gone on for `margin_s` beyond that point."""
        self._margin_s = margin_s
        # The losses that it has not been cleared of, and their decode workers.
        self._recent: list[_Loss] = []
        self._lost_views: set[WorkerView] = set()
        self._total = 0

    @property
    def count(self) -> int:
        return sum(loss.is_real for loss in self._recent) if self._recent else 0

    def too_many(self) -> str | None:
        """The limit that the request has reached, such as "2 workers". None if it may go on."""
        if self.count >= MAX_LOST_WORKERS:
            return f"{MAX_LOST_WORKERS} workers"
        return f"{_MAX_LOSSES} connections" if self._total >= _MAX_LOSSES else None

    def is_sibling(self, view: WorkerView) -> bool:
        """Whether the worker shares a failure domain with a lost one, and so may be dead too."""
        domain = view.worker.failure_domain
        others = (lost for lost in self._lost_views if lost is not view)
        return bool(domain) and any(lost.worker.failure_domain == domain for lost in others)

    def note(self, view: WorkerView, attempt: Attempt, was_cut: bool) -> None:
        """Counts a lost decode worker, and the prefill workers that the request lost there.

        `was_cut` means that only the connection ended, so the worker may be alive.
        """
        self._recent += [_Loss(attempt.prefilled_s)] * attempt.lost_prefill_workers
        self._recent = [loss for loss in self._recent if not self._clears(attempt, loss)]
        if not self._recent:
            self._lost_views.clear()
        if not self.is_sibling(view):
            disconnected = view if was_cut else None
            self._recent.append(_Loss(attempt.ran_s, disconnected, view.connections))
            self._lost_views.add(view)
            self._total += 1

    def _clears(self, attempt: Attempt, loss: _Loss) -> bool:
        """Whether this attempt came far enough to show that the request did not cause `loss`.

        An answer that is not streamed starts over, so only its time shows how far it came.
        """
        is_longer = attempt.ran_s >= 2 * loss.after_s + self._margin_s
        return is_longer or attempt.streamed_s >= self._margin_s
