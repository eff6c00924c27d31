"""Which prefill workers a decode worker avoids, because their handoffs keep failing. No I/O."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.fleet.reasons import Fallback
from kvrelay.v1.worker_pb2 import PrefillPeer

_FAILURES_IN_A_ROW = 3
# It doubles each time that the peer is tried again and fails.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 60.0
# These say nothing about the pair: the peer is only busy, or the registry is at fault.
_BLAMELESS = (Fallback.PREFILL_OVERLOADED, Fallback.CLAIM_FAILED)


@dataclass
class _Record:
    incarnation: str
    failures: int = 0
    reason: str = ""
    pause_s: float = 0
    avoided_until: float = 0


class PeerHealth:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: dict[str, _Record] = {}

    def succeeded(self, peer: PrefillPeer) -> None:
        self._records.pop(peer.id, None)

    def failed(self, peer: PrefillPeer, reason: str) -> None:
        if reason in _BLAMELESS or self.avoids(peer):
            return
        record = self._records[peer.id] = self._record(peer) or _Record(peer.incarnation)
        record.failures, record.reason = record.failures + 1, reason
        if record.failures >= _FAILURES_IN_A_ROW:
            record.pause_s = min(_LONGEST_PAUSE_S, 2 * record.pause_s or _FIRST_PAUSE_S)
            record.avoided_until = self._clock() + record.pause_s

    def avoids(self, peer: PrefillPeer) -> bool:
        record = self._record(peer)
        return record is not None and self._clock() < record.avoided_until

    def avoided(self) -> dict[str, str]:
        """The last reason of each peer that is avoided now, by its id."""
        now = self._clock()
        return {name: r.reason for name, r in self._records.items() if now < r.avoided_until}

    def _record(self, peer: PrefillPeer) -> _Record | None:
        """A worker that has restarted begins afresh."""
        record = self._records.get(peer.id)
        return record if record and record.incarnation == peer.incarnation else None
