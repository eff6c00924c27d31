"""Decides when one model's workers change roles, so that the pools follow the load. No I/O."""

from collections import deque

from kvrelay.fleet.demand import Demand, Reading, measure
from kvrelay.fleet.role_change import Listed

# Nothing changes while both pools are less loaded than this.
_MIN_STRAIN = 0.7
# Nor unless that takes this share off the tighter pool's load, or roles would flap.
_MIN_GAIN = 0.1


class Balancer:
    """Picks the workers of one model that should change role, from a window of readings.

    It has no other state, so two balancers make the same changes.
    """

    def __init__(self, window_s: float, max_gap_s: float | None) -> None:
        self._window_s = window_s
        self._max_gap_s = max_gap_s
        self._readings: deque[Reading] = deque()

    def add(self, reading: Reading) -> None:
        """Adds a reading to the window. Any change of role starts the window again."""
        readings = self._readings
        if readings and _has_role_changed(readings[-1], reading):
            readings.clear()
        readings.append(reading)
        while len(readings) > 2 and reading.time_s - readings[1].time_s >= self._window_s:
            readings.popleft()

    def demand(self) -> Demand | None:
        """The load over the window. None until it has a whole window of readings."""
        readings = self._readings
        if not readings or readings[-1].time_s - readings[0].time_s < self._window_s:
            return None
        return measure(readings, self._max_gap_s)

    def pool(self, role: str) -> list[Listed]:
        return [worker for worker in self._readings[-1].workers if worker["role"] == role]

    def changes(self) -> list[tuple[str, str]]:
        """The workers that should change now, each as its id and its new role."""
        demand = self.demand()
        if not demand:
            return []
        prefills = self.pool("prefill")
        decodes = self.pool("decode")
        total = len(prefills) + len(decodes)
        strain = demand.strain(len(prefills), len(decodes))
        if total < 2 or strain < _MIN_STRAIN:
            return []
        best = demand.best_split(total)
        if demand.strain(best, total - best) > strain * (1 - _MIN_GAIN):
            return []
        givers, role = (decodes, "prefill") if best > len(prefills) else (prefills, "decode")
        # By id and not by load, which two balancers might see differently.
        able = sorted(worker["id"] for worker in givers if not worker["role_refusal"])
        # Half of the way, since an overloaded pool hides how much the other would have to do.
        count = (abs(best - len(prefills)) + 1) // 2
        return [(worker_id, role) for worker_id in able[:count]]


def _has_role_changed(before: Reading, after: Reading) -> bool:
    roles = {worker["incarnation"]: worker["role"] for worker in before.workers}
    return any(roles.get(w["incarnation"], w["role"]) != w["role"] for w in after.workers)
