"""WorkerService on a prefill worker."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from kvrelay import logs, rpc
from kvrelay.tracing import Span
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_worker.frontend.connector_client import Control
from kvrelay_worker.frontend.servicer import Servicer
from kvrelay_worker.frontend.worker_status import Tally
from kvrelay_worker.local_prefill import Prompt
from kvrelay_worker.transfer_params import prefill_params, read_front_handle

log = logging.getLogger(__name__)

T = TypeVar("T")

_SILENCE_CHECK_S = 0.5


@dataclass(frozen=True)
class Computed:
    transfer_params: dict[str, Any] | None
    cached_tokens: int
    first_token: pb.FirstToken | None


class EngineRefusal(Exception):
    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.code = grpc.StatusCode.INTERNAL
        if http_status in (429, 503):
            self.code = grpc.StatusCode.RESOURCE_EXHAUSTED
        elif http_status == 502:
            self.code = grpc.StatusCode.UNAVAILABLE
        elif http_status < 500:
            self.code = grpc.StatusCode.INVALID_ARGUMENT


# Computes a prompt under these transfer parameters. Raises EngineRefusal.
Compute = Callable[
    [Prompt, pb.FirstTokenSampling | None, dict[str, Any]], Coroutine[Any, Any, Computed]
]


@contextlib.contextmanager
def admitted(tally: Tally, num_tokens: int) -> Iterator[None]:
    if not tally.has_room():
        raise EngineRefusal(429, "it is draining" if tally.closed else "it is at --max-requests")
    with tally.running(), tally.backlog.holding(num_tokens):
        yield


async def unless_silent(
    work: Coroutine[Any, Any, T], silent_s: Callable[[], float], timeout_s: float
) -> T:
    task = asyncio.create_task(work)
    try:
        while silent_s() < timeout_s:
            if (await asyncio.wait([task], timeout=_SILENCE_CHECK_S))[0]:
                return task.result()
        raise EngineRefusal(502, f"its engine has been silent for {timeout_s:g} s")
    finally:
        task.cancel()


class PrefillService(Servicer):
    def __init__(
        self, compute: Compute, control: Control, tally: Tally, peer_timeout_s: float
    ) -> None:
        self._peer_timeout_s = peer_timeout_s
        self._compute = compute
        self._control = control
        super().__init__(tally)

    async def Prefill(  # type: ignore[override]
        self, request: pb.PrefillRequest, context: rpc.Context
    ) -> None:
        # The registry can tell others of this worker before the connector has told its front end.
        if self._control.member.worker.incarnation not in ("", request.incarnation):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has restarted")
        prompt = Prompt(
            list(request.token_ids), request.cache_salt, request.priority, request.adapter
        )
        ticket, request_id = secrets.token_hex(16), request.origin.request_id
        logs.REQUEST_ID.set(request_id)
        span = Span("prefill worker", request.origin.traceparent)
        params = prefill_params(ticket, request_id, span.traceparent)
        try:
            with admitted(self._tally, len(prompt.token_ids)):
                sampling = request.sampling if request.HasField("sampling") else None
                work = self._compute(prompt, sampling, params)
                computed = await unless_silent(work, self._control.silent_s, self._peer_timeout_s)
            handle = read_front_handle(computed.transfer_params)
            if handle is None or handle.carried is None:
                raise EngineRefusal(429, "it pinned nothing, as happens at --max-pinned-fraction")
            first_token = None if handle.carried.owner.layout.stops_short else computed.first_token
            await context.write(
                pb.PrefillResponse(
                    handoff=handle.carried,
                    cached_tokens=computed.cached_tokens,
                    first_token=first_token,
                )
            )
            span.end(request_id=request_id, tokens=len(prompt.token_ids))
            await asyncio.Future()  # The call holds the pin until its caller ends it.
        except EngineRefusal as refusal:
            log.warning("did not prefill a prompt: %s", refusal.code.name)
            await context.abort(refusal.code, str(refusal))
        finally:
            span.end(failed=True, request_id=request_id)
            self._control.release(ticket)
