"""Remembers the workers that have left the fleet, so that /fleet can show them. No I/O."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import WORKER_STATE_DRAINING, Member

_MEMORY_S = 600.0
# After this long with no replacement, the smaller fleet is taken to be meant.
_UNREPLACED_MEMORY_S = 3600.0
_MAX_LOST = 1000


@dataclass
class Loss:
    """A worker that went without draining, as it last was."""

    member: Member
    at_s: float
    # Whether the fleet has its capacity back.
    is_replaced: bool


class Departures:
    """The workers that were lost lately, and the models that have lost a worker."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # By worker id, oldest first.
        self._lost: dict[str, Loss] = {}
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
            self._lost[member.worker.id] = Loss(member, now, is_replaced=not member.worker.endpoint)
            if len(self._lost) > _MAX_LOST:
                del self._lost[next(iter(self._lost))]

    def joined(self, worker_id: str) -> None:
        self._lost.pop(worker_id, None)

    def is_missing(self, worker_id: str) -> bool:
        """Whether it was lost and not replaced, so that its return only makes up for itself."""
        loss = self._lost.get(worker_id)
        return loss is not None and not loss.is_replaced

    def replace_one(self, newcomer: Member) -> None:
        """Lets a worker that has just joined make up for the latest loss in its pool."""
        pool = _pool_of(newcomer)
        for loss in reversed(self._lost.values()):
            if not loss.is_replaced and _pool_of(loss.member) == pool:
                loss.is_replaced = True
                return

    def lost(self) -> list[tuple[Loss, float]]:
        """Each recent loss, and how many seconds ago it was."""
        ages = ((loss, self._clock() - loss.at_s) for loss in self._lost.values())
        return [
            (loss, age_s)
            for loss, age_s in ages
            if age_s < (_MEMORY_S if loss.is_replaced else _UNREPLACED_MEMORY_S)
        ]

    def missed_models(self) -> list[str]:
        """The models that count as down if they have no worker now."""
        return [model for model, until in self._missed_until.items() if self._clock() < until]


def _pool_of(member: Member) -> tuple[str, int]:
    return model_of(member.worker), member.status.role
