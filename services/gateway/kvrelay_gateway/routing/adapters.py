"""Which LoRA adapters a model's workers should have, after clients' loads and unloads. No I/O.

Each worker lists the last change that it has followed for each name, and the latest of those
counts. So every gateway comes to the same result, and none has anything to store.
"""

from collections.abc import Iterable

from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import AdapterChange, Worker


class LatestChanges:
    """The latest change of each adapter, over these workers."""

    def __init__(self, workers: Iterable[Worker] = ()) -> None:
        self._by_model: dict[str, dict[str, AdapterChange]] = {}
        for worker in workers:
            for name, change in worker.adapter_changes.items():
                if change.changed_unix_us > self.changed_unix_us(model_of(worker), name):
                    self._by_model.setdefault(model_of(worker), {})[name] = change

    def changed_unix_us(self, model: str, name: str) -> int:
        """0 if no client has changed that adapter."""
        change = self._by_model.get(model, {}).get(name)
        return change.changed_unix_us if change else 0

    def missed_by(self, worker: Worker) -> dict[str, AdapterChange]:
        """The changes that the worker has yet to follow, by the adapter's name."""
        if not self._by_model:  # Every worker is asked twice a second, and few fleets change any.
            return {}
        latest = self._by_model.get(model_of(worker), {})
        return {name: change for name, change in latest.items() if _misses(worker, name, change)}


def _misses(worker: Worker, name: str, change: AdapterChange) -> bool:
    followed = worker.adapter_changes.get(name)
    if followed and followed.changed_unix_us >= change.changed_unix_us:
        return False
    return bool(change.path) or name in worker.adapters
