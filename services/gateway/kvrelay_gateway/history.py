"""What the gateway records of each request: its id, its span and its row in /fleet."""

import random
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from kvrelay import logs
from kvrelay.openai_api import Headers
from kvrelay.tracing import Span
from kvrelay.v1.fleet_pb2 import Origin
from kvrelay.v1.worker_pb2 import Stage

HISTORY_LENGTH = 30
_TRACEPARENT_BYTES = 55


class HistoryEntry:
    """How one request went, with nothing of its prompt. `close` adds it to the history."""

    def __init__(self, history: deque["HistoryEntry"], route: str, headers: Headers) -> None:
        self.request_id = f"{random.getrandbits(64):016x}"
        logs.REQUEST_ID.set(self.request_id)
        parent = dict(headers).get(b"traceparent", b"")[:_TRACEPARENT_BYTES]
        self._span = Span("gateway", parent.decode("ascii", "ignore"))
        self.origin = Origin(request_id=self.request_id, traceparent=self._span.traceparent)
        # It stays 0 if the client leaves before any response.
        self.status = 0
        # How the last decode worker spent its time. Empty unless the response ended there.
        self.stages: Sequence[Stage] = ()
        self._history, self._route = history, route
        self._began_s = self._sent_s = self._ended_s = time.time()
        self._sent_to: list[str] = []

    def note_sent(self, worker_id: str) -> None:
        self._sent_to.append(worker_id)
        self._sent_s = time.time()

    def close(self) -> None:
        self._ended_s, status = time.time(), int(self.status)
        self._history.appendleft(self)
        self._span.end(
            failed=status >= 500, request_id=self.request_id, route=self._route, status=status
        )

    def document(self) -> dict[str, Any]:
        offset_ms = (self._sent_s - self._began_s) * 1000
        stages = [
            {
                "name": stage.name,
                "start_ms": round(offset_ms + stage.start_ms, 1),
                "duration_ms": round(stage.duration_ms, 1),
                "detail": stage.detail,
                "failed": stage.failed,
            }
            for stage in self.stages
        ]
        return {
            "id": self.request_id,
            "route": self._route,
            "status": int(self.status),
            "began_unix_ms": round(self._began_s * 1000),
            "duration_ms": round((self._ended_s - self._began_s) * 1000, 1),
            "decode_workers": self._sent_to,
            "stages": stages,
        }
