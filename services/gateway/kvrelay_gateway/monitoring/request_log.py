"""The requests that a gateway remembers: the running, the latest, the failed and the slowest."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator

from kvrelay_gateway.monitoring.history import HistoryEntry
from kvrelay_gateway.monitoring.record import RequestRecord

# How many can be looked up by id. They take about 3 MB.
NUM_REMEMBERED = 5000
_NUM_LATEST = 30
_NUM_LISTED = 10
_NUM_SLOWEST = 5
_SLOWEST_MINUTES = 10


class _Slowest:
    """The slowest requests of the last few minutes, by one measure."""

    def __init__(self) -> None:
        # For each minute, oldest first, a heap of its slowest.
        self._minutes: dict[int, list[tuple[float, str, RequestRecord]]] = {}

    def add(self, record: RequestRecord, time_ms: float, minute: int) -> None:
        if minute not in self._minutes:
            self._forget(minute)
            self._minutes[minute] = []
        heap = self._minutes[minute]
        if len(heap) < _NUM_SLOWEST:
            heapq.heappush(heap, (time_ms, record.id, record))
        elif time_ms > heap[0][0]:
            heapq.heapreplace(heap, (time_ms, record.id, record))

    def records(self, minute: int) -> list[RequestRecord]:
        self._forget(minute)
        items = heapq.nlargest(_NUM_SLOWEST, itertools.chain(*self._minutes.values()))
        return [record for _, _, record in items]

    def _forget(self, minute: int) -> None:
        self._minutes = {m: h for m, h in self._minutes.items() if minute - m <= _SLOWEST_MINUTES}


class RequestLog:
    """Keeps the requests that generate in bounded memory, so that no flood hides a slow one."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.running: dict[str, HistoryEntry] = {}
        # Newest first, and packed.
        self._ended: deque[bytes] = deque(maxlen=NUM_REMEMBERED)
        self._failed: deque[RequestRecord] = deque(maxlen=_NUM_LISTED)
        self._longest = _Slowest()
        # Long answers would crowd out those that were slow to begin.
        self._latest_to_begin = _Slowest()

    def add(self, record: RequestRecord) -> None:
        """Takes a request that has ended."""
        self._ended.appendleft(record.pack())
        if record.outcome == "failed":
            self._failed.appendleft(record)
        if record.outcome != "refused":
            minute = self._minute()
            self._longest.add(record, record.duration_ms, minute)
            self._latest_to_begin.add(record, record.first_token_ms or record.duration_ms, minute)

    def document(self) -> dict[str, object]:
        """Its part of /fleet. Of the running requests, it lists those that are longest silent."""
        silent = heapq.nsmallest(_NUM_LISTED, self.running.values(), key=lambda e: e.heard_s)
        return {
            "requests": list(map(RequestRecord.unpack, itertools.islice(self._ended, _NUM_LATEST))),
            "failed_requests": list(self._failed),
            "slowest_requests": self._slowest(),
            "running_requests": [entry.record_so_far() for entry in silent],
            "total_running_requests": len(self.running),
        }

    def find(self, wanted: str) -> list[RequestRecord]:
        """The latest requests that have this id, X-Request-Id or trace id."""
        found: dict[str, RequestRecord] = {}
        for record in self._candidates(wanted):
            if wanted in (record.id, record.client_request_id, record.trace_id):
                found[record.id] = record
                if len(found) == _NUM_LISTED:
                    break
        return list(found.values())

    def _candidates(self, wanted: str) -> Iterator[RequestRecord]:
        yield from (e.record_so_far() for e in self.running.values() if wanted in e.ids)
        text = wanted.encode(errors="replace")
        yield from (RequestRecord.unpack(packed) for packed in self._ended if text in packed)
        yield from self._failed
        yield from self._slowest()

    def _slowest(self) -> list[RequestRecord]:
        minute = self._minute()
        both = self._longest.records(minute) + self._latest_to_begin.records(minute)
        return sorted({r.id: r for r in both}.values(), key=lambda r: -r.duration_ms)

    def _minute(self) -> int:
        return int(self._clock() // 60)
