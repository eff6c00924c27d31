"""Keeps the cost of routing a request the same for any size of fleet. No I/O.

Only a shortlist is scored: the workers that last had a prompt like this one, and a few others in
turn. The least loaded of a few is almost as good a choice as the least loaded of all.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence

from kvrelay_gateway.routing.worker_view import WorkerView

NUM_OTHERS = 8
# For a decode worker that will pull. Its streams share each step, so none waits for an idle one.
NUM_OTHERS_TO_PULL = 4
# For each indexed chunk, so about three of each role.
_MAX_HOLDERS = 6
_MAX_INDEXED_CHUNKS = 1 << 18
# More than one, since a prompt's deepest match may be from a single attempt that failed.
_MATCHES_READ = 2


class Holders:
    """An index from prefix hashes to the workers that last had that prefix."""

    def __init__(self) -> None:
        self._ids: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def note(self, hashes: Sequence[int], worker_ids: Sequence[str]) -> None:
        """Notes that these workers have a prompt, under a few of its chunks."""
        latest = tuple(worker_ids)
        for index in _indexed_positions(len(hashes)):
            chunk = hashes[index]
            ids = latest
            if earlier := self._ids.pop(chunk, None):
                ids = tuple(dict.fromkeys(latest + earlier))[:_MAX_HOLDERS]
            self._ids[chunk] = ids
        while len(self._ids) > _MAX_INDEXED_CHUNKS:
            self._ids.popitem(last=False)

    def forget_all_but(self, worker_ids: Container[str]) -> None:
        """Drops the oldest entries for as long as they name none of these workers."""
        while self._ids and not any(name in worker_ids for name in next(iter(self._ids.values()))):
            self._ids.popitem(last=False)

    def of(self, hashes: Sequence[int]) -> list[str]:
        """The ids of the workers that had the longest prefixes of this prompt."""
        deepest = list(filter(self._ids.__contains__, hashes))[-_MATCHES_READ:]
        return list(dict.fromkeys(name for chunk in deepest for name in self._ids[chunk]))


@functools.lru_cache(maxsize=1024)
def _indexed_positions(num_chunks: int) -> tuple[int, ...]:
    """The chunks that are 0, 1, 3, 7, ... from each end of a prompt.

    They are dense at the start for shared system prompts, and at the end for a next turn.
    """
    distances = [(1 << power) - 1 for power in range(num_chunks.bit_length())]
    return tuple({index for n in distances for index in (n, num_chunks - 1 - n)})


class Candidates:
    """The ready workers that can serve one kind of request."""

    def __init__(self, views: Iterable[WorkerView]) -> None:
        self.all = list(views)
        self._members = frozenset(self.all)
        self._turn = 0

    @functools.cached_property
    def by_version(self) -> dict[str, "Candidates"]:
        versions = {view.version for view in self.all}
        return {one: Candidates(w for w in self.all if w.version == one) for one in versions}

    def best_first(
        self,
        holders: Iterable[WorkerView],
        rank: Callable[[list[WorkerView]], list[WorkerView]],
        will_do: Callable[[WorkerView], bool],
        num_others: int = NUM_OTHERS,
    ) -> list[WorkerView]:
        """Ranks the shortlist, or all if its best will not do. `rank` may leave workers out."""
        if len(self.all) > NUM_OTHERS:
            held = filter(self._members.__contains__, holders)
            ranked = rank(list(dict.fromkeys((*held, *self._next(num_others)))))
            if ranked and will_do(ranked[0]):
                return ranked
        return rank(self.all)

    def _next(self, count: int) -> list[WorkerView]:
        start = self._turn
        self._turn = (self._turn + count) % len(self.all)
        others = self.all[start : start + count]
        return others + self.all[: count - len(others)]
