"""Lets other threads wait for the device's work of a step. The model's thread waits for none."""

import threading

from kvrelay_worker.kv.cache import Cache, Fence, no_wait

# A step is queued long before this, unless the engine hangs.
_MAX_QUEUING_S = 60.0


class _Step:
    """A step's fence, which can be handed out before all of the step's work has been queued."""

    def __init__(self) -> None:
        self.is_queued = threading.Event()
        self.fence: Fence = no_wait

    def __call__(self) -> None:
        if not self.is_queued.wait(_MAX_QUEUING_S):
            raise TimeoutError("the engine has not finished its step")
        self.fence()


class StepFences:
    """Only the model's thread uses it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # For all steps before the one that vLLM is queuing.
        self.earlier: Fence = no_wait
        self._current: _Step | None = None

    def current(self) -> Fence:
        """The fence of the step that vLLM is queuing."""
        self._current = self._current or _Step()
        return self._current

    def end_step(self) -> None:
        """Called once the step's work has been queued, a drafter's included."""
        self.earlier = self._cache.fence()
        if step := self._current:
            self._current = None
            step.fence = self.earlier
            step.is_queued.set()
