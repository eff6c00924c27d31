"""What the gateway notes of one request while it runs, from which its RequestRecord is made."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Sequence

import msgspec

from kvrelay.serving_api.openai_api import CLIENT_ID_HEADER, Headers
from kvrelay.telemetry import logs
from kvrelay.telemetry.tracing import Span, trace_id
from kvrelay.v1.worker_pb2 import PromptUsage, Stage
from kvrelay_gateway.monitoring.record import (
    RequestRecord,
    TimedStage,
    waiting_and_computing_ms,
)
from kvrelay_gateway.monitoring.traffic import CountedPrompt, Traffic
from kvrelay_gateway.routing.fleet import Placement

_TRACEPARENT_BYTES = 55
# The most that is kept of any text that a client chose.
MAX_TEXT = 200


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Answer(msgspec.Struct):
    usage: _Usage


def new_request_id() -> str:
    return f"{random.getrandbits(64):016x}"


class HistoryEntry:
    """One running request's notes."""

    def __init__(self, api: str, route: str, headers: Headers, request_id: str) -> None:
        self.api = api
        self.route = route
        self.request_id = request_id
        logs.REQUEST_ID.set(request_id)
        by_name = dict(headers)
        self._client_id = by_name.get(CLIENT_ID_HEADER, b"")[:MAX_TEXT].decode("latin-1")
        parent = by_name.get(b"traceparent", b"")[:_TRACEPARENT_BYTES]
        self.span = Span("gateway", parent.decode("ascii", "ignore"))
        # The model that it named, and the fleet's first name for that one. Empty: none.
        self.named_model = ""
        self.model = ""
        # The HTTP status, or that of the error that ended a stream. 0 while there is no response.
        self.status = 0
        # Whether all of the response was passed on.
        self.is_whole = False
        # The gateway's own error, or else why a decode worker was lost. Never vLLM's error, which
        # may quote a prompt.
        self.error = ""
        # How the last decode worker spent its time. Empty unless the response ended there.
        self.stages: Sequence[Stage] = ()
        self._prompts: dict[int, CountedPrompt] = {}
        self._answer_tokens: int | None = None
        self._began_unix_s = time.time()
        self._began_s = time.monotonic()
        # When it arrived, or a worker last reported tokens.
        self.heard_s = self._began_s
        # Since its arrival: when it went to its first decode worker, and to its last.
        self._first_sent_s = 0.0
        self._sent_s = 0.0
        self._sent_to: list[str] = []
        self._offered_prefill: str | None = None

    @property
    def ids(self) -> tuple[str, ...]:
        """All that it can be looked up by."""
        return self.request_id, self._client_id, trace_id(self.span.traceparent)

    def note_sent(self, placement: Placement) -> None:
        self._sent_s = time.monotonic() - self._began_s
        if not self._sent_to:
            self._first_sent_s = self._sent_s
        self._sent_to.append(placement.decode.id)
        may_hand_off = placement.prefills and not placement.is_prefill_slower
        self._offered_prefill = placement.prefills[0].id if may_hand_off else None

    def note_usage(self, traffic: Traffic, usage: PromptUsage) -> None:
        """Counts a worker's report on one of the request's prompts in its model's traffic."""
        self.heard_s = time.monotonic()
        before = self._prompts.get(usage.index)
        self._prompts[usage.index] = traffic.count(usage, before, self._sent_s)

    def note_answer(self, body: bytes) -> None:
        """Reads a beam search's usage from its answer, since its steps do not add up to that."""
        if len(self._prompts) > 1 and any(p.is_beam_step for p in self._prompts.values()):
            with contextlib.suppress(msgspec.DecodeError):
                usage = msgspec.json.decode(body, type=_Answer).usage
                self._answer_tokens = usage.completion_tokens

    def outcome(self) -> str:
        """How it ended: "ok", "refused" (4xx), "failed" (5xx), or "left" if its client did."""
        if self.status >= 400:
            return "failed" if self.status >= 500 else "refused"
        if self.is_whole:
            return "ok"
        # Some clients hang up at a stream's last token, before its end.
        has_all = self._prompts and all(prompt.is_finished for prompt in self._prompts.values())
        return "ok" if self.status and has_all else "left"

    def record(self) -> RequestRecord:
        """The record of a request that has just ended."""
        duration_s = time.monotonic() - self._began_s
        stages = self._reported_stages() or self._stages_from_usage(duration_s)
        record = RequestRecord(
            id=self.request_id,
            client_request_id=self._client_id,
            trace_id=trace_id(self.span.traceparent),
            api=self.api,
            route=self.route,
            model=self.model,
            status=int(self.status),
            outcome=self.outcome(),
            error=self.error[:MAX_TEXT],
            began_unix_ms=round(self._began_unix_s * 1000),
            duration_ms=_ms(duration_s),
            decode_workers=self._sent_to,
            prefill_workers=list({stage.peer: None for stage in stages if stage.peer}),
            stages=stages,
            gateway_ms=_ms(self._first_sent_s if self._sent_to else duration_s),
            earlier_workers_ms=_ms(self._sent_s - self._first_sent_s),
        )
        if not self.stages:
            record.offered_prefill_worker = self._offered_prefill
        if stages:
            waiting_ms, computing_ms = waiting_and_computing_ms(stages)
            record.waiting_ms = _tenths(record.gateway_ms + waiting_ms)
            record.computing_ms = _tenths(computing_ms)
        if self._prompts:
            self._add_tokens(record)
        return record

    def record_so_far(self) -> RequestRecord:
        record = self.record()
        record.outcome = "running"
        record.silent_ms = _ms(time.monotonic() - self.heard_s)
        return record

    def _reported_stages(self) -> list[TimedStage]:
        sent_ms = self._sent_s * 1000
        return [
            TimedStage(
                s.name,
                _tenths(sent_ms + s.start_ms),
                _tenths(s.duration_ms),
                s.detail,
                s.failed,
                s.peer,
            )
            for s in self.stages
        ]

    def _stages_from_usage(self, duration_s: float) -> list[TimedStage]:
        """Coarse stages, for a request that has had a token, but that no worker has ended."""
        if not (prompt := next(iter(self._prompts.values()), None)):
            return []
        if prompt.first_token_s < self._sent_s:  # That was on an earlier worker.
            return [TimedStage("decode", _ms(self._sent_s), _ms(duration_s - self._sent_s))]
        times_s = (
            *(self._sent_s, self._sent_s + prompt.queued_s, prompt.scheduled_s),
            *(prompt.first_token_s, duration_s),
        )
        names = "render", "queue", "prefill", "decode"
        return [
            TimedStage(name, _ms(start_s), _ms(max(0, end_s - start_s)))
            for name, (start_s, end_s) in zip(names, itertools.pairwise(times_s), strict=True)
        ]

    def _add_tokens(self, record: RequestRecord) -> None:
        prompt_tokens = 0
        cached_tokens = 0
        generated_tokens = 0
        first_token_s = math.inf
        reasons: dict[str, None] = {}
        for prompt in self._prompts.values():
            generated_tokens += prompt.generated_tokens
            reasons |= dict.fromkeys(prompt.finish_reasons.values())
            if not prompt.is_beam_step:
                prompt_tokens += prompt.prompt_tokens
                cached_tokens += prompt.cached_tokens
                first_token_s = min(first_token_s, prompt.first_token_s)
        record.first_token_ms = _ms(first_token_s)
        record.prompt_tokens = prompt_tokens
        record.cached_tokens = cached_tokens
        record.completion_tokens = self._answer_tokens or generated_tokens
        record.finish = ",".join(reasons)


def _ms(seconds: float) -> float:
    return round(seconds * 10_000) / 10


def _tenths(value: float) -> float:
    return round(value * 10) / 10  # Several times as fast as round(value, 1).
