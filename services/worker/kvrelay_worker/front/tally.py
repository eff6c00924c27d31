import contextlib
from collections import Counter
from collections.abc import Iterator

from kvrelay.reasons import Fallback, LocalPrefill
from kvrelay.v1.fleet_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_READY, WorkerStatus


class Tally:
    """The front end's share of the worker's status."""

    def __init__(self) -> None:
        self.draining = False
        self.running_requests = 0
        self._pulls = 0
        self._pulled_blocks = 0
        self._reasons: Counter[Fallback | LocalPrefill] = Counter()

    def count(self, reason: Fallback | LocalPrefill) -> None:
        self._reasons[reason] += 1

    def count_pull(self, num_blocks: int) -> None:
        """For attached workers. Elsewhere the connector counts pulls."""
        self._pulls += 1
        self._pulled_blocks += num_blocks

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.running_requests += 1
        try:
            yield
        finally:
            self.running_requests -= 1

    def status(self) -> WorkerStatus:
        counts = self._reasons.items()
        return WorkerStatus(
            state=WORKER_STATE_DRAINING if self.draining else WORKER_STATE_READY,
            running_requests=self.running_requests,
            pulls=self._pulls,
            pulled_blocks=self._pulled_blocks,
            fallbacks={reason: n for reason, n in counts if isinstance(reason, Fallback)},
            local_prefills={reason: n for reason, n in counts if isinstance(reason, LocalPrefill)},
        )
