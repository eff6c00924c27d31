"""Lets a limit on the number of requests refuse the least urgent first."""

import contextlib
from collections import Counter
from collections.abc import Iterator

# A request that has begun can no longer be turned away cleanly, even for a more urgent one. So
# those that outrank others may fill a limit this many times over.
OVERFILL = 2


class Priorities:
    """Counts the requests that are held, by vLLM's `priority`, of which lower is more urgent."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._counts)

    @contextlib.contextmanager
    def holding(self, priority: int) -> Iterator[None]:
        self._counts[priority] += 1
        try:
            yield
        finally:
            self._counts[priority] -= 1
            if not self._counts[priority]:
                del self._counts[priority]

    def is_within(self, limit: int, num_held: int, priority: int | None) -> bool:
        """Whether a new request is under the limit, once less urgent ones are not counted."""
        if num_held >= limit and priority is not None:
            num_held -= sum(count for held, count in self._counts.items() if held > priority)
        return num_held < limit
