"""Which peers a worker avoids, because their handoffs keep failing. No I/O."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.worker_pb2 import PrefillPeer
from kvrelay_worker.backoff import Backoff

_FAILURES_IN_A_ROW = 3
_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 60.0
# These say nothing about the pair. The cause is the load, the prompt or the registry.
_BLAMELESS = (
    Fallback.PREFILL_OVERLOADED,
    Fallback.PIN_EXPIRED,
    Fallback.PREFILL_REFUSED,
    Fallback.CLAIM_FAILED,
)


class PeerError(Exception):
    """A handoff from one peer failed."""

    def __init__(self, reason: Fallback, details: str | None = None) -> None:
        super().__init__(details or reason)
        self.reason = reason


@dataclass
class _Record:
    """A peer's failures since its last success."""

    incarnation: str
    backoff: Backoff
    failures: int = 0
    reason: str = ""


class PeerHealth:
    """A circuit breaker for each peer, which opens after a few failed handoffs in a row."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: dict[str, _Record] = {}

    @contextlib.contextmanager
    def watching(self, peer: PrefillPeer) -> Iterator[None]:
        """Wraps one handoff from the peer, and notes whether it raised a PeerError."""
        try:
            yield
        except PeerError as error:
            self._note_failure(peer, error.reason)
            raise
        self._records.pop(peer.id, None)

    def avoids(self, peer: PrefillPeer) -> bool:
        record = self._record(peer)
        return record is not None and record.backoff.is_paused

    def avoided(self) -> dict[str, str]:
        """The last reason of each peer that is avoided now, by its id."""
        return {name: r.reason for name, r in self._records.items() if r.backoff.is_paused}

    def _note_failure(self, peer: PrefillPeer, reason: Fallback) -> None:
        if reason in _BLAMELESS or self.avoids(peer):
            return
        backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, self._clock)
        record = self._record(peer) or _Record(peer.incarnation, backoff)
        self._records[peer.id] = record
        record.failures += 1
        record.reason = reason
        if record.failures >= _FAILURES_IN_A_ROW:
            record.backoff.pause()

    def _record(self, peer: PrefillPeer) -> _Record | None:
        """The peer's record, unless it has restarted since."""
        record = self._records.get(peer.id)
        return record if record and record.incarnation == peer.incarnation else None
