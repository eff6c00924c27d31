"""Where one request's time went: its row in /fleet, its log line and its span's fields. No I/O."""

import operator
from collections.abc import Sequence
from typing import Self

import msgspec
from msgspec.structs import astuple, replace

_START = operator.attrgetter("start_ms")
_QUEUES = ("prefill_queue", "queue")
_KV = {"pull": "pulled", "local_prefill": "local"}
_REPORTED = (
    *("waiting_ms", "computing_ms", "first_token_ms"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "finish"),
)


class TimedStage(msgspec.Struct, gc=False):
    """A worker's Stage, timed from the request's arrival at the gateway.

    It is a copy, since the message would keep all that arrived with it in memory.
    """

    name: str
    start_ms: float
    duration_ms: float
    detail: str = ""
    failed: bool = False
    peer: str = ""

    @property
    def is_work(self) -> bool:
        """Whether the request got on, and did not stand in a queue or wait for a failure.

        A local prefill is marked as failed only to show that it was a fallback.
        """
        return self.name == "local_prefill" or not (self.failed or self.name in _QUEUES)


class RequestRecord(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """How one request went, or has gone so far, with nothing of its prompt or its answer."""

    id: str
    client_request_id: str
    trace_id: str
    api: str
    route: str
    model: str
    status: int
    outcome: str
    error: str
    began_unix_ms: int
    duration_ms: float
    # Each that had the request, and those that the last one asked.
    decode_workers: list[str]
    prefill_workers: list[str]
    # The last decode worker's.
    stages: list[TimedStage]
    # Before it went to any worker, and from then until it went to the last.
    gateway_ms: float
    earlier_workers_ms: float
    # The gateway's first choice. It is given only if the decode worker has not said whom it asked.
    offered_prefill_worker: str | None = None
    # These are None until a worker has reported them.
    waiting_ms: float | None = None
    computing_ms: float | None = None
    first_token_ms: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish: str | None = None
    # While it runs: how long ago it arrived, or a worker last reported tokens.
    silent_ms: float | None = None

    def pack(self) -> bytes:
        """The record in a fraction of the memory that its objects take."""
        stages = list(map(astuple, self.stages))
        return msgspec.msgpack.encode((astuple(replace(self, stages=[])), stages))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        values, stages = msgspec.msgpack.decode(packed)
        record = cls(**dict(zip(cls.__struct_fields__, values, strict=True)))
        record.stages = [TimedStage(*stage) for stage in stages]
        return record

    def fields(self, named_model: str) -> dict[str, str | float]:
        """The record as flat fields, for a log line or a span. Both skip the empty ones."""
        fields: dict[str, str | float] = {
            "request_id": self.id,
            "trace_id": self.trace_id,
            "client_request_id": self.client_request_id,
            "api": self.api,
            "model": named_model or self.model,
            "status": self.status,
            "outcome": self.outcome,
            "decode": ",".join(self.decode_workers),
            "prefill": ",".join(self.prefill_workers),
        }
        if self.offered_prefill_worker:
            fields["offered_prefill"] = self.offered_prefill_worker
        if self.earlier_workers_ms:
            fields["earlier_workers_ms"] = self.earlier_workers_ms
        if self.stages:
            fields |= _stage_fields(self.stages)
        for name in _REPORTED:
            if (value := getattr(self, name)) is not None:
                fields[name] = value
        fields["duration_ms"] = self.duration_ms
        fields["error"] = self.error
        return fields


def _stage_fields(stages: Sequence[TimedStage]) -> dict[str, str | float]:
    """Where the KV came from and why, and each kind of stage's total time."""
    times: dict[str, float] = {}
    sources: dict[str, None] = {}
    reasons: dict[str, None] = {}
    for stage in stages:
        name = stage.name + "_ms"
        if name in times:
            times[name] = round(times[name] + stage.duration_ms, 1)
        else:
            times[name] = stage.duration_ms
        if stage.name in _KV and stage.is_work:
            sources[_KV[stage.name]] = None
        if stage.detail and (stage.failed or stage.name == "local_prefill"):
            reasons[stage.detail] = None
    return {"kv": ",".join(sources), "reason": ",".join(reasons), **times}


def waiting_and_computing_ms(stages: Sequence[TimedStage]) -> tuple[float, float]:
    """Divides the time that the stages cover.

    A request's prompts run side by side, and it waits only while none of them is worked on.
    """
    covered_ms = 0.0
    covered_until_ms = 0.0
    computing_ms = 0.0
    computing_until_ms = 0.0
    for stage in sorted(stages, key=_START):
        start_ms = stage.start_ms
        end_ms = start_ms + stage.duration_ms
        if end_ms > covered_until_ms:
            covered_ms += end_ms - max(start_ms, covered_until_ms)
            covered_until_ms = end_ms
        if end_ms > computing_until_ms and stage.is_work:
            computing_ms += end_ms - max(start_ms, computing_until_ms)
            computing_until_ms = end_ms
    return max(0.0, covered_ms - computing_ms), computing_ms
