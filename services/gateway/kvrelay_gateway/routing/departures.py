"""Remembers the workers that have left the fleet, so that /fleet can show them. No I/O."""

import math
from collections.abc import Callable

from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import WORKER_STATE_DRAINING, Member

_MEMORY_S = 600.0
_MAX_LOST = 1000


class Departures:
    """The workers that were lost lately, and the models that have lost a worker."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # The workers that went without draining, and when. Oldest first.
        self._lost: dict[str, tuple[Member, float]] = {}
        # For each model, until when it counts as down if it has no worker.
        self._missed_until: dict[str, float] = {}

    def left(self, member: Member) -> None:
        """Notes that the registry has dropped a worker.

        A model whose last worker drained was probably retired, so it counts as down only for a
        while. Any other does until it has a worker again.
        """
        is_drained = member.status.state == WORKER_STATE_DRAINING
        now = self._clock()
        # An offline engine has no endpoint, and leaves whenever its work is done.
        if member.worker.endpoint and (model := model_of(member.worker)):
            self._missed_until[model] = now + _MEMORY_S if is_drained else math.inf
        if not is_drained:
            self._lost[member.worker.id] = member, now
            if len(self._lost) > _MAX_LOST:
                del self._lost[next(iter(self._lost))]

    def joined(self, worker_id: str) -> None:
        self._lost.pop(worker_id, None)

    def lost(self) -> list[tuple[Member, float]]:
        """Each worker that was lost lately, and how many seconds ago."""
        ages = ((member, self._clock() - then) for member, then in self._lost.values())
        return [(member, age_s) for member, age_s in ages if age_s < _MEMORY_S]

    def missed_models(self) -> list[str]:
        """The models that count as down if they have no worker now."""
        return [model for model, until in self._missed_until.items() if self._clock() < until]
