"""One request's stages on a decode worker: for its gateway, its trace and the metrics."""

import asyncio
import functools
import time
from typing import NamedTuple

from prometheus_client import Histogram

from kvrelay.telemetry.tracing import Span
from kvrelay.v1.control_pb2 import PullOutcome
from kvrelay.v1.fleet_pb2 import Origin
from kvrelay.v1.worker_pb2 import Stage

_MAX_STAGES = 32
BUCKETS_S = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]

_STAGE = Histogram(
    "kvrelay_stage_seconds", "Each stage of a request.", ["stage"], buckets=BUCKETS_S
)
_histogram_of = functools.cache(_STAGE.labels)


class EngineTimes(NamedTuple):
    """When an engine began a prompt, and when it had the first token."""

    scheduled_s: float
    first_token_s: float


class Timeline:
    """Records a request's stages. Times are in seconds since the epoch, as a trace wants them."""

    def __init__(self, origin: Origin) -> None:
        self.stages: list[Stage] = []
        self._began_s = time.time()
        self._latest_s = self._began_s
        self._span = Span("decode worker", origin.traceparent)
        self._is_closed = False
        # Goes with its calls to other workers, whose spans are then children of this one's.
        self.origin = Origin(
            request_id=origin.request_id,
            traceparent=self._span.traceparent,
            decode_worker_id=origin.decode_worker_id,
        )

    def rendered(self) -> None:
        """Ends the render stage: the request is now a prompt. Of a batch, the first counts."""
        if not self.stages:
            self.add("render", self._began_s)

    def add(
        self,
        name: str,
        start_s: float,
        end_s: float | None = None,
        detail: str = "",
        failed: bool = False,
        peer: str = "",
    ) -> None:
        """Records a stage, which ends now unless `end_s` is given."""
        end_s = max(start_s, end_s or time.time())
        self._latest_s = max(self._latest_s, end_s)
        _histogram_of(name).observe(end_s - start_s)
        Span(name, self._span.traceparent, start_s).end(end_s, failed, detail=detail)
        if len(self.stages) < _MAX_STAGES:
            start_ms = (start_s - self._began_s) * 1000
            duration_ms = (end_s - start_s) * 1000
            self.stages.append(
                Stage(
                    name=name,
                    start_ms=start_ms,
                    duration_ms=duration_ms,
                    detail=detail,
                    failed=failed,
                    peer=peer,
                )
            )

    def add_prefill(self, started_s: float, compute_s: float, peer: str) -> None:
        """Records a peer's prefill that has just ended: its wait, if known, and its computing."""
        if compute_s:
            began_s = max(started_s, time.time() - compute_s)
            self.add("prefill_queue", started_s, began_s, peer, peer=peer)
            started_s = began_s
        self.add("prefill", started_s, None, peer, peer=peer)

    def add_local_prefill(
        self, started_s: float, times: EngineTimes | None, reason: str, is_fallback: bool
    ) -> None:
        """Records this worker's own prefill: its wait, if known, and its computing."""
        if times:
            self.add("queue", started_s, times.scheduled_s)
            started_s = max(started_s, times.scheduled_s)
        self.add(
            "local_prefill", started_s, times.first_token_s if times else None, reason, is_fallback
        )

    def add_pull(self, started_s: float, ended: asyncio.Future[PullOutcome]) -> None:
        """Records a pull that has just ended as two stages: its wait, and its transfer."""
        if not ended.cancelled():
            pull = ended.result()
            now_s = time.time()
            pulling_s = max(started_s, now_s - pull.pull_ms / 1000)
            self.add("queue", started_s, pulling_s)
            self.add("pull", pulling_s, now_s, pull.failure or pull.transport, bool(pull.failure))

    def close(self) -> None:
        """Records the rest of the time as decode, and ends the span. Safe to call twice."""
        if not self._is_closed:
            self._is_closed = True
            if len(self.stages) > 1:
                self.add("decode", self._latest_s)
            self._span.end(request_id=self.origin.request_id, worker=self.origin.decode_worker_id)
