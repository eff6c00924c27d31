"""Where one request's time went: its row in /fleet, its log line and its span's fields. No I/O."""

from collections.abc import Iterable, Sequence

import msgspec

_QUEUES = ("prefill_queue", "queue")
_KV = {"pull": "pulled", "local_prefill": "local"}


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

    def fields(self, named_model: str) -> dict[str, str | float]:
        """The record as flat fields, for a log line or a span. Unknown ones are left out."""
        times: dict[str, float] = {}
        kv = []
        reasons = []
        for stage in self.stages:
            name = f"{stage.name}_ms"
            if name in times:
                times[name] = round(times[name] + stage.duration_ms, 1)
            else:
                times[name] = stage.duration_ms
            if stage.name in _KV and stage.is_work:
                kv.append(_KV[stage.name])
            if stage.failed or stage.name == "local_prefill":
                reasons.append(stage.detail)
        fields = {
            "client_request_id": self.client_request_id,
            "api": self.api,
            "model": named_model or self.model,
            "status": self.status,
            "outcome": self.outcome,
            "decode": ",".join(self.decode_workers),
            "prefill": ",".join(self.prefill_workers),
            "offered_prefill": self.offered_prefill_worker,
            "kv": ",".join(once_each(kv)),
            "reason": ",".join(once_each(reasons)),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "finish": self.finish,
            "earlier_workers_ms": self.earlier_workers_ms or None,
            **times,
            "waiting_ms": self.waiting_ms,
            "computing_ms": self.computing_ms,
            "first_token_ms": self.first_token_ms,
            "duration_ms": self.duration_ms,
            "error": self.error,
        }
        return {name: value for name, value in fields.items() if value is not None and value != ""}


def waiting_and_computing_ms(stages: Sequence[TimedStage]) -> tuple[float, float]:
    """Divides the time that the stages cover.

    A request's prompts run side by side, and it waits only while none of them is worked on.
    """
    spans = sorted([(s.start_ms, s.start_ms + s.duration_ms, s.is_work) for s in stages])
    covered_ms = 0.0
    covered_until_ms = 0.0
    computing_ms = 0.0
    computing_until_ms = 0.0
    for start_ms, end_ms, is_work in spans:
        if end_ms > covered_until_ms:
            covered_ms += end_ms - max(start_ms, covered_until_ms)
            covered_until_ms = end_ms
        if is_work and end_ms > computing_until_ms:
            computing_ms += end_ms - max(start_ms, computing_until_ms)
            computing_until_ms = end_ms
    return max(0.0, covered_ms - computing_ms), computing_ms


def once_each(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, words)))
