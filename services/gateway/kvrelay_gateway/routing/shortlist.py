"""Keeps the cost of routing a request the same for any size of fleet. No I/O.

Only a shortlist is scored: the workers that last had a prompt like this one, and a few others in
turn. The least loaded of a few is almost as good a choice as the least loaded of all.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from kvrelay_gateway.routing.worker_view import WorkerView

_NUM_OTHERS = 8
# For each landmark, so about three of each role.
_MAX_HOLDERS = 6
_MAX_LANDMARKS = 1 << 18
# A conversation's deepest landmark may be one that a single failed attempt left.
_LANDMARKS_READ = 2


class Holders:
    """Which workers last had a prompt's start. It indexes a few chunks of each, its landmarks."""

    def __init__(self) -> None:
        self._ids: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def note(self, hashes: Sequence[int], worker_ids: Sequence[str]) -> None:
        """Landmarks are dense at both ends, for shared system prompts and for next turns."""
        distances = [(1 << power) - 1 for power in range(len(hashes).bit_length())]
        for chunk in {hashes[index] for n in distances for index in (n, -1 - n)}:
            ids = tuple(worker_ids)
            if earlier := self._ids.pop(chunk, None):
                ids = tuple(dict.fromkeys(ids + earlier))[:_MAX_HOLDERS]
            self._ids[chunk] = ids
        while len(self._ids) > _MAX_LANDMARKS:
            self._ids.popitem(last=False)

    def of(self, hashes: Sequence[int]) -> list[str]:
        """The ids of those that had the longest start of this prompt."""
        deepest = list(filter(self._ids.__contains__, hashes))[-_LANDMARKS_READ:]
        return list(dict.fromkeys(name for chunk in deepest for name in self._ids[chunk]))


class Candidates:
    """The ready workers that can serve one kind of request."""

    def __init__(self, views: Iterable[WorkerView]) -> None:
        self.all = list(views)
        self._members = frozenset(self.all)
        self._turn = 0

    def best_first(
        self,
        holders: Iterable[WorkerView],
        rank: Callable[[list[WorkerView]], list[WorkerView]],
        will_do: Callable[[WorkerView], bool],
    ) -> list[WorkerView]:
        """Ranks the shortlist, or all if its best will not do. `rank` may leave workers out."""
        if len(self.all) > _NUM_OTHERS:
            held = filter(self._members.__contains__, holders)
            ranked = rank(list(dict.fromkeys((*held, *self._next_others()))))
            if ranked and will_do(ranked[0]):
                return ranked
        return rank(self.all)

    def _next_others(self) -> list[WorkerView]:
        start = self._turn
        self._turn = (self._turn + _NUM_OTHERS) % len(self.all)
        return [self.all[index % len(self.all)] for index in range(start, start + _NUM_OTHERS)]
