import time
from collections.abc import Callable

from kvrelay.v1.registry_pb2 import MemberRecord


class Heard:
    """What workers have told this replica, which is all the news there is in an outage. No I/O."""

    def __init__(self, lease_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._lease_s = lease_s
        self._clock = clock
        # Each entry is a record, or None if the worker has left, and its deadline.
        self._entries: dict[str, tuple[MemberRecord | None, float]] = {}

    def __contains__(self, worker_id: str) -> bool:
        return worker_id in self._entries

    def note(self, worker_id: str, record: MemberRecord | None) -> None:
        self._entries[worker_id] = record, self._clock() + self._lease_s

    def get(self, worker_id: str) -> MemberRecord | None:
        """None if the worker has left or fallen silent."""
        record, end = self._entries[worker_id]
        return record if end > self._clock() else None

    def all(self) -> dict[str, MemberRecord | None]:
        return {worker_id: self.get(worker_id) for worker_id in self._entries}

    def defer_to(self, stored: Callable[[str], MemberRecord | None]) -> None:
        """Forgets workers that have gone, been replaced or moved to another replica."""
        for worker_id, ours in self.all().items():
            theirs = stored(worker_id)
            if not (ours and theirs and ours.worker.incarnation == theirs.worker.incarnation):
                del self._entries[worker_id]
