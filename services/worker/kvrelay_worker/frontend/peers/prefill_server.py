"""Answers the peers that ask this worker to compute or lend a prompt. See worker.proto."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from http import HTTPStatus

from kvrelay.net.outbox import Outbox, let_it_leave
from kvrelay.net.pipe import Pipe
from kvrelay.serving_api import openai_api
from kvrelay.tasks import Tasks, until_first
from kvrelay.telemetry import logs
from kvrelay.telemetry.tracing import Span, trace_id
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_PREFILL
from kvrelay_worker.frontend.backend import Backend, Early, EngineRefusal

log = logging.getLogger(__name__)

_SILENCE_CHECK_S = 0.5

_Respond = Callable[[pb.PrefillResponse], None]


class PrefillServer:
    """Serves one peer's Prefills call, with a task for each request on it."""

    def __init__(self, backend: Backend, peer_timeout_s: float, is_logged: bool) -> None:
        self._backend = backend
        self._peer_timeout_s = peer_timeout_s
        self._is_logged = is_logged
        self._tasks = Tasks()
        # By request: its task, and the event that its handoff was pulled.
        self._running: dict[int, tuple[asyncio.Task[object], asyncio.Event]] = {}
        self._outbox: Outbox[pb.PrefillEvent] = Outbox(pb.PrefillEvent.ByteSize)

    async def serve(self, pipe: Pipe[pb.PrefillCommands]) -> None:
        def take(message: pb.PrefillCommands) -> None:
            if ids := [command.id for command in message.commands if command.HasField("start")]:
                pipe.write(_message([pb.PrefillEvent(id=number, taken=True) for number in ids]))
            for command in message.commands:
                self._obey(command)

        try:
            await until_first(pipe.read(take), self._outbox.pour(pipe, _message))
        finally:
            await self._tasks.cancel()

    async def answer(self, number: int, request: pb.PrefillRequest, pulled: asyncio.Event) -> None:
        """Computes or lends a prompt, and keeps its blocks pinned until the caller is done."""
        is_loan = request.HasField("loan")
        request_id = request.origin.request_id
        logs.REQUEST_ID.set(request_id)
        span = Span("lender" if is_loan else "prefill worker", request.origin.traceparent)
        request.origin.traceparent = span.traceparent
        respond = functools.partial(self._respond, number)
        began_s = time.monotonic()
        try:
            with contextlib.ExitStack() as on_end:
                response = await self._admit_and_prefill(request, respond, on_end)
                respond(response)
                took_s = time.monotonic() - began_s
                await let_it_leave()
                self._record(request, response, span, took_s)
                if response.HasField("handoff"):
                    await pulled.wait()
                    self._backend.pulled(response.handoff.id)
        except EngineRefusal as refusal:
            if not is_loan:
                log.warning("did not prefill a prompt: status %d", refusal.http_status)
            self._refuse(number, refusal)
        except Exception as error:
            log.exception("a prefill failed")
            self._refuse(number, EngineRefusal(HTTPStatus.INTERNAL_SERVER_ERROR, repr(error)))
        finally:
            span.end(failed=True, request_id=request_id)

    def _obey(self, command: pb.PrefillCommand) -> None:
        number = command.id
        if number in self._running:
            task, pulled = self._running[number]
            if command.pulled:
                pulled.set()
            else:
                task.cancel()
        elif command.HasField("start"):
            pulled = asyncio.Event()
            task = self._tasks.spawn(self.answer(number, command.start, pulled))
            self._running[number] = task, pulled
            task.add_done_callback(lambda _: self._running.pop(number))

    async def _admit_and_prefill(
        self, request: pb.PrefillRequest, respond: _Respond, on_end: contextlib.ExitStack
    ) -> pb.PrefillResponse:
        status = self._backend.status
        # A loan is always admitted: it computes nothing, and moves off a draining worker need it.
        if request.HasField("loan"):
            return await self._from_engine(request, respond, on_end)
        if not status.serves(ROLE_PREFILL):
            raise EngineRefusal(HTTPStatus.NOT_IMPLEMENTED, "this is a decode worker")
        if not status.has_room(may_overfill=status.outranks_enough(request.priority)):
            why = "it is draining" if status.closed else "it is at --max-requests"
            raise EngineRefusal(HTTPStatus.TOO_MANY_REQUESTS, why)
        num_tokens = len(request.token_ids) or len(request.http.body) // openai_api.BYTES_PER_TOKEN
        with status.running(), status.prefilling(num_tokens):
            return await self._from_engine(request, respond, on_end)

    async def _from_engine(
        self, request: pb.PrefillRequest, respond: _Respond, on_end: contextlib.ExitStack
    ) -> pb.PrefillResponse:
        """Gets the backend's response, and sends any early one. Gives up on a silent engine."""
        early = Early()
        task = asyncio.create_task(self._backend.prefill(request, on_end, early))
        on_end.callback(task.cancel)
        awaited = {task, early}
        while self._backend.silent_s() < self._peer_timeout_s:
            done, awaited = await asyncio.wait(
                awaited, timeout=_SILENCE_CHECK_S, return_when=asyncio.FIRST_COMPLETED
            )
            if task in done:
                return task.result()
            if early in done:
                respond(early.result())
        why = f"its engine has been silent for {self._peer_timeout_s:g} s"
        raise EngineRefusal(HTTPStatus.BAD_GATEWAY, why)

    def _respond(self, number: int, response: pb.PrefillResponse) -> None:
        self._outbox.put(pb.PrefillEvent(id=number, response=response))

    def _refuse(self, number: int, why: EngineRefusal) -> None:
        refusal = pb.PrefillEvent.Refusal(http_status=why.http_status, cause=why.cause)
        self._outbox.put(pb.PrefillEvent(id=number, refusal=refusal))

    def _record(
        self, request: pb.PrefillRequest, response: pb.PrefillResponse, span: Span, took_s: float
    ) -> None:
        """Ends a request's span, and for a prompt that it computed, writes its log line."""
        origin = request.origin
        fields: dict[str, str | float] = {
            "decode": origin.decode_worker_id,
            "tokens": len(request.token_ids),
        }
        if response.compute_s:
            fields["waited_ms"] = round(1000 * max(0, took_s - response.compute_s), 1)
            fields["computed_ms"] = round(1000 * response.compute_s, 1)
        worker_id = self._backend.member().worker.id
        span.end(None, False, request_id=origin.request_id, worker=worker_id, **fields)
        if self._is_logged and not (request.HasField("loan") or response.is_declined):
            trace = trace_id(origin.traceparent)
            log.info("prefilled", extra=logs.about(origin.request_id, trace_id=trace, **fields))


def _message(events: list[pb.PrefillEvent]) -> pb.PrefillEvents:
    return pb.PrefillEvents(events=events)
