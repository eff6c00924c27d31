"""The sizes of a decode worker's recent prompts, which its heartbeats carry. No I/O.

`kvrelay.fleet.recent_load` puts all workers' together, to work out how many the load needs.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator

from kvrelay.fleet.prompt_sizes import PromptSizes
from kvrelay.v1.fleet_pb2 import RecentPrompts

# Longer than the time between two heartbeats, even in a large fleet.
_KEPT_S = 5.0
# Of running prompts and of ended ones, so that a heartbeat stays small.
_MAX_LISTED = 1024


class PromptLog:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._running: dict[int, PromptSizes] = {}
        self._ended: deque[tuple[float, bytes]] = deque(maxlen=_MAX_LISTED)
        self._num_ended = 0
        self._changed_s = 0.0

    @contextlib.contextmanager
    def running(self, sizes: PromptSizes) -> Iterator[None]:
        """Lists a prompt as running during the block, which must leave `sizes` as it ended."""
        self._running[id(sizes)] = sizes
        self._changed_s = self._clock()
        try:
            yield
        finally:
            del self._running[id(sizes)]
            self._changed_s = self._clock()
            self._ended.append((self._changed_s, sizes.pack()))
            self._num_ended += 1

    def message(self) -> RecentPrompts:
        while self._ended and self._clock() - self._ended[0][0] > _KEPT_S:
            self._ended.popleft()
        running = itertools.islice(self._running.values(), _MAX_LISTED)
        return RecentPrompts(
            running=b"".join([sizes.pack() for sizes in running]),
            ended=b"".join([record for _, record in self._ended]),
            num_ended=self._num_ended,
            changed_unix_s=self._changed_s,
        )
