"""What the gateway records of one request, for its span, its log line and its row in /fleet."""

import random
import time
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from typing import Any

from kvrelay.serving_api.openai_api import CLIENT_ID_HEADER, Headers
from kvrelay.telemetry import logs
from kvrelay.telemetry.tracing import Span
from kvrelay.v1.fleet_pb2 import Origin
from kvrelay.v1.worker_pb2 import PromptUsage, Stage
from kvrelay_gateway.monitoring.traffic import CountedPrompt, Traffic

_TRACEPARENT_BYTES = 55
# The most that is kept of any text that a client chose.
_MAX_TEXT = 200
_KV = {"pull": "pulled", "local_prefill": "local"}


def new_request_id() -> str:
    return f"{random.getrandbits(64):016x}"


class HistoryEntry:
    """How one request went, with nothing of its prompt or its answer."""

    def __init__(self, api: str, route: str, headers: Headers, request_id: str) -> None:
        self.api = api
        self.route = route
        self.request_id = request_id
        logs.REQUEST_ID.set(request_id)
        by_name = dict(headers)
        self._client_id = by_name.get(CLIENT_ID_HEADER, b"")[:_MAX_TEXT].decode("latin-1")
        parent = by_name.get(b"traceparent", b"")[:_TRACEPARENT_BYTES]
        self._span = Span("gateway", parent.decode("ascii", "ignore"))
        self.origin = Origin(request_id=request_id, traceparent=self._span.traceparent)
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
        self._began_s = time.time()
        self._sent_s = self._began_s
        self._ended_s = self._began_s
        self._sent_to: list[str] = []

    def note_sent(self, worker_id: str) -> None:
        self._sent_to.append(worker_id)
        self._sent_s = time.time()

    def note_usage(self, traffic: Traffic, usage: PromptUsage) -> None:
        """Counts a worker's report on one of the request's prompts in its model's traffic."""
        before = self._prompts.get(usage.index)
        sent_s = self._sent_s - self._began_s
        self._prompts[usage.index] = traffic.count(usage, before, sent_s)

    def outcome(self) -> str:
        """How it ended: "ok", "refused" (4xx), "failed" (5xx), or "left" if its client did."""
        if self.status >= HTTPStatus.BAD_REQUEST:
            return "failed" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "refused"
        # Some clients hang up at a stream's last token, before its end.
        has_all = self._prompts and all(prompt.is_finished for prompt in self._prompts.values())
        return "ok" if self.is_whole or (self.status and has_all) else "left"

    def close(self) -> None:
        self._ended_s = time.time()
        status = int(self.status)
        self._span.end(
            failed=status >= 500, request_id=self.request_id, route=self.route, status=status
        )

    def log_fields(self) -> dict[str, object]:
        """The fields of its line in the access log."""
        stages = self.stages
        prompts = self._prompts.values()
        times: dict[str, float] = {}
        for stage in stages:
            name = f"{stage.name}_ms"
            times[name] = round(times.get(name, 0) + stage.duration_ms, 1)
        if prompts:
            times["first_token_ms"] = round(1000 * min(p.first_token_s for p in prompts), 1)
        return {
            "client_request_id": self._client_id,
            "api": self.api,
            "model": self.named_model[:_MAX_TEXT] or self.model,
            "status": int(self.status),
            "outcome": self.outcome(),
            "decode": ",".join(self._sent_to),
            "prefill": _once_each(stage.peer for stage in stages),
            "kv": _once_each(_KV[s.name] for s in stages if _gave_kv(s)),
            "reason": _once_each(s.detail for s in stages if s.failed or s.name == "local_prefill"),
            **self._token_counts(),
            "finish": _once_each(r for p in prompts for r in p.finish_reasons.values()),
            **times,
            "duration_ms": self._duration_ms(),
            "error": self.error[:_MAX_TEXT],
        }

    def document(self) -> dict[str, Any]:
        """Its row in /fleet."""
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
            "route": self.route,
            "model": self.model,
            "status": int(self.status),
            "outcome": self.outcome(),
            "error": self.error[:_MAX_TEXT],
            "began_unix_ms": round(self._began_s * 1000),
            "duration_ms": self._duration_ms(),
            "decode_workers": self._sent_to,
            "stages": stages,
            **self._token_counts(),
        }

    def _duration_ms(self) -> float:
        return round((self._ended_s - self._began_s) * 1000, 1)

    def _token_counts(self) -> dict[str, int]:
        """The token counts over all its prompts. Empty unless a worker has reported any."""
        if not (prompts := self._prompts.values()):
            return {}
        return {
            "prompt_tokens": sum(prompt.prompt_tokens for prompt in prompts),
            "cached_tokens": sum(prompt.cached_tokens for prompt in prompts),
            "completion_tokens": sum(prompt.generated_tokens for prompt in prompts),
        }


def _gave_kv(stage: Stage) -> bool:
    """Whether this stage produced the prompt's KV.

    A local prefill always does: it is marked as failed only to show that it was a fallback.
    """
    return stage.name == "local_prefill" or (stage.name == "pull" and not stage.failed)


def _once_each(words: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(filter(None, words)))
