"""A replica's own copy of its workers' records, for when the store is down. No I/O."""

import time
from collections.abc import Callable

from kvrelay.v1.registry_pb2 import MemberRecord


class LocalRecords:
    """The latest record of each worker that has called this replica, kept for one lease."""

    def __init__(self, lease_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._lease_s = lease_s
        self._clock = clock
        # Each entry is a record, or None if the worker has left, and its deadline.
        self._entries: dict[str, tuple[MemberRecord | None, float]] = {}

    def __contains__(self, worker_id: str) -> bool:
        return worker_id in self._entries

    def note(self, worker_id: str, record: MemberRecord | None) -> None:
        """Keeps a worker's record for another lease. None: the worker has left."""
        self._entries[worker_id] = record, self._clock() + self._lease_s

    def get(self, worker_id: str) -> MemberRecord | None:
        """A noted worker's record. None if it has left, or its lease has run out."""
        record, end = self._entries[worker_id]
        return record if end > self._clock() else None

    def all(self) -> dict[str, MemberRecord | None]:
        return {worker_id: self.get(worker_id) for worker_id in self._entries}

    def reconcile(self, stored: Callable[[str], MemberRecord | None]) -> None:
        """Forgets workers that have gone, been replaced or moved to another replica.

        `stored` gives a worker's record in the store.
        """
        for worker_id, ours in self.all().items():
            theirs = stored(worker_id)
            if not (ours and theirs and ours.worker.incarnation == theirs.worker.incarnation):
                del self._entries[worker_id]
