"""The requests that this gateway has served last, for /fleet. They hold nothing of a prompt."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvrelay.v1.worker_pb2 import Stage

_LENGTH = 30


class Served(NamedTuple):
    request_id: str
    route: str
    # 0 if the client left first.
    status: int
    began_s: float
    ended_s: float
    # Those that it was sent to, in order.
    decode_workers: list[str]
    # Those on the last of them, from `stages_began_s`. None if it did not end there.
    stages: Sequence[Stage]
    stages_began_s: float


class History:
    def __init__(self) -> None:
        self._served: deque[Served] = deque(maxlen=_LENGTH)
        self.add = self._served.appendleft

    def document(self) -> list[dict[str, Any]]:
        return [_request(served) for served in self._served]


def _request(served: Served) -> dict[str, Any]:
    offset_ms = (served.stages_began_s - served.began_s) * 1000
    stages = [
        {
            "name": stage.name,
            "start_ms": round(offset_ms + stage.start_ms, 1),
            "duration_ms": round(stage.duration_ms, 1),
            "detail": stage.detail,
            "failed": stage.failed,
        }
        for stage in served.stages
    ]
    return {
        "id": served.request_id,
        "route": served.route,
        "status": served.status,
        "began_unix_ms": round(served.began_s * 1000),
        "duration_ms": round((served.ended_s - served.began_s) * 1000, 1),
        "decode_workers": served.decode_workers,
        "stages": stages,
    }
