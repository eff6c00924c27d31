"""WorkerService, where requests enter a worker: `Relay` from gateways, `Prefill` from its peers."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator
from http import HTTPStatus

import grpc

from kvrelay.net import rpc
from kvrelay.net.outbox import Outbox
from kvrelay.serving_api import openai_api, routes
from kvrelay.tasks import Tasks, until_first
from kvrelay.telemetry import logs
from kvrelay.telemetry.tracing import Span, trace_id
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer
from kvrelay_worker.frontend.backend import Backend, Early, EngineRefusal
from kvrelay_worker.frontend.migration.journal import Journal
from kvrelay_worker.frontend.peers.prefill_client import TAKEN
from kvrelay_worker.frontend.prompt_news import PromptNews
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.role_switch import RoleSwitch

log = logging.getLogger(__name__)

_BEAT_INTERVAL_S = 1.0
_SILENCE_CHECK_S = 0.5
_LEAVING_INTERVAL_S = 0.5
# The share of the peer timeout that an engine may be silent for. The rest is for noticing it.
_MAX_SILENT_SHARE = 0.7
# A status travels in a header, which has a limit.
_MAX_CAUSE = 500
_PREFILL_PATH = "/kvrelay.v1.WorkerService/Prefill"
_CODES = {
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def _size_bytes(event: pb.Event | None) -> int:
    if event is None:
        return 0
    return len(event.body.data) or event.ByteSize()


class WorkerService(WorkerServiceServicer):
    """The gRPC service of one backend. See worker.proto."""

    def __init__(
        self, backend: Backend, peer_timeout_s: float, unlogged_paths: str | None = None
    ) -> None:
        self._backend = backend
        self._is_logged = logs.path_filter(unlogged_paths)
        self._status = backend.status
        self._peer_timeout_s = peer_timeout_s
        self._tasks = Tasks()
        self._requests: set[RelayedRequest] = set()
        self._role_switch = RoleSwitch(backend, self._requests)
        self._news = PromptNews()

    async def Relay(  # type: ignore[override]
        self, requests: AsyncIterator[pb.RelayRequest], context: rpc.Context
    ) -> None:
        """Serves one gateway's relay stream, with a task for each request on it."""
        if not self._status.serves(ROLE_DECODE):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is a prefill worker")
        # None stands for a heartbeat, which is a message with no event.
        outbox: Outbox[pb.Event | None] = Outbox(_size_bytes)
        running: dict[int, RelayedRequest] = {}

        def emit(event: pb.Event) -> None:
            # A prompt's usage comes just before its output, and is worth no message of its own.
            outbox.put(event, can_wait=event.HasField("usage") and bool(event.exchange_id))

        def obey(command: pb.Command) -> None:
            exchange_id = command.exchange_id
            backend = self._backend
            if request := running.get(exchange_id):
                if not command.HasField("has_successor"):
                    request.obey(command)
                elif command.has_successor:
                    self._status.stranded.discard(request)
                else:
                    self._status.stranded.add(request)
            elif command.HasField("start"):
                journal = Journal(command.start.journal, backend.sees_tokens)
                request = RelayedRequest(exchange_id, command.start, emit, journal, backend.is_dead)
                running[exchange_id] = request
                request.on_prefilled = functools.partial(self._news.tell, outbox.put, command.start)
                self._requests.add(request)
                self._status.stranded.add(request)
                task = self._tasks.spawn(self._answer(request))
                task.add_done_callback(lambda _: self._forget(running.pop(exchange_id)))

        async def read() -> None:
            async for message in requests:
                for command in message.commands:
                    obey(command)

        async def write() -> None:
            while True:
                batch = await outbox.take()
                if events := list(filter(None, batch)):
                    await context.write(pb.RelayResponse(events=events))
                if len(events) < len(batch):
                    await context.write(pb.RelayResponse())

        async def beat() -> None:
            """Sends heartbeats while the engine answers, and returns once it is long silent."""
            while not self._is_silent():
                if self._backend.silent_s() <= _BEAT_INTERVAL_S / 2:
                    outbox.put(None)
                await asyncio.sleep(_BEAT_INTERVAL_S)

        async def move_away() -> None:
            while True:
                await asyncio.sleep(_LEAVING_INTERVAL_S)
                if not self._status.is_leaving:
                    continue
                for request in running.values():
                    if request.can_move():
                        request.ask_to_move()

        try:
            await until_first(read(), write(), beat(), move_away())
        finally:
            self._news.forget(outbox.put)
            for request in running.values():
                request.cancel()
        if self._is_silent():  # The gateway then moves this worker's streams.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "its engine does not answer")

    async def Prefill(  # type: ignore[override]
        self, request: pb.PrefillRequest, context: rpc.Context
    ) -> None:
        """Computes or lends a prompt, and keeps its blocks pinned until the caller hangs up."""
        is_loan = request.HasField("loan")
        if not (is_loan or self._status.serves(ROLE_PREFILL)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is a decode worker")
        # The registry can tell others of this worker before the connector has told its front end.
        if self._backend.member().worker.incarnation not in ("", request.incarnation):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has restarted")
        request_id = request.origin.request_id
        logs.REQUEST_ID.set(request_id)
        span = Span("lender" if is_loan else "prefill worker", request.origin.traceparent)
        request.origin.traceparent = span.traceparent
        began_s = time.monotonic()
        try:
            with contextlib.ExitStack() as on_end:
                await context.send_initial_metadata([TAKEN])
                response = await self._prefill(request, context, on_end)
                await context.write(response)
                self._record_prefill(request, response, span, time.monotonic() - began_s)
                if response.HasField("handoff"):
                    await asyncio.Future()  # The call holds the pin until its caller ends it.
        except EngineRefusal as refusal:
            status = refusal.http_status
            codes = grpc.StatusCode
            code = _CODES.get(status, codes.INVALID_ARGUMENT if status < 500 else codes.INTERNAL)
            if not is_loan:
                log.warning("did not prefill a prompt: %s", code.name)
            await context.abort(code, str(refusal), (TAKEN,))
        finally:
            span.end(failed=True, request_id=request_id)

    async def Drain(self, request: pb.DrainRequest, context: rpc.Context) -> pb.DrainResponse:
        self._status.draining = True
        return pb.DrainResponse()

    async def SetRole(self, request: pb.SetRoleRequest, context: rpc.Context) -> pb.SetRoleResponse:
        return await self._role_switch.set_role(request, context)

    async def KeepDecoding(  # type: ignore[override]
        self, request: pb.KeepDecodingRequest, context: rpc.Context
    ) -> None:
        await self._role_switch.keep_decoding(context)

    async def ChangeAdapter(
        self, request: pb.ChangeAdapterRequest, context: rpc.Context
    ) -> pb.ChangeAdapterResponse:
        try:
            await self._backend.change_adapter(request.name, request.change)
        except EngineRefusal as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal)[:_MAX_CAUSE])
        return pb.ChangeAdapterResponse()

    def _forget(self, request: RelayedRequest) -> None:
        self._requests.remove(request)
        self._status.stranded.discard(request)

    def _is_silent(self) -> bool:
        return self._backend.silent_s() >= self._peer_timeout_s * _MAX_SILENT_SHARE

    async def _answer(self, request: RelayedRequest) -> None:
        """Checks a relayed request's route, key and room, and has the backend answer it."""
        start = request.start
        if not (route := routes.relayed(start.path)):
            request.fail(HTTPStatus.NOT_FOUND, "The worker has no such route.")
            return
        if route.needs_key_check and start.method == "POST" and not self._has_key(request):
            request.fail(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")
            return
        if start.method == "POST" and not self._has_room(request):
            request.refuse_as_overloaded()
            return
        logs.REQUEST_ID.set(start.origin.request_id)
        try:
            with self._status.running(), request.on_end:
                await self._backend.answer(request)
        except Exception:
            log.exception("%s failed", start.path)
        request.give_up()  # Which does nothing if the response is whole.
        if self._is_logged(start.path):
            stages = request.timeline.stages
            fields = logs.about(
                start.origin.request_id,
                trace_id=trace_id(request.timeline.origin.traceparent),
                status=request.status,
                prefill=",".join(dict.fromkeys(stage.peer for stage in stages if stage.peer)),
                **{f"{stage.name}_ms": round(stage.duration_ms, 1) for stage in stages},
            )
            log.info("served %s", route.name, extra=fields)

    def _record_prefill(
        self, request: pb.PrefillRequest, response: pb.PrefillResponse, span: Span, took_s: float
    ) -> None:
        """Ends a Prefill call's span, and for a prompt that it computed, writes its log line."""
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
        if self._is_logged(_PREFILL_PATH) and not (
            request.HasField("loan") or response.is_declined
        ):
            trace = trace_id(origin.traceparent)
            log.info("prefilled", extra=logs.about(origin.request_id, trace_id=trace, **fields))

    def _has_room(self, request: RelayedRequest) -> bool:
        status = self._status
        if request.start.stands_by:  # Its old worker still serves it, so a refusal costs nothing.
            return status.has_room() and not status.is_leaving
        if status.priorities and not status.has_room():
            priority = openai_api.priority_of(request.headers, request.start.body)
            request.may_overfill |= status.outranks_enough(priority)
        return status.has_room(request.may_overfill)

    def _has_key(self, request: RelayedRequest) -> bool:
        return self._backend.keys.admits(dict(request.headers).get(b"authorization", b""))

    async def _prefill(
        self, request: pb.PrefillRequest, context: rpc.Context, on_end: contextlib.ExitStack
    ) -> pb.PrefillResponse:
        status = self._status
        # A loan is always admitted: it computes nothing, and moves off a draining worker need it.
        if request.HasField("loan"):
            return await self._from_engine(request, context, on_end)
        if not status.has_room(may_overfill=status.outranks_enough(request.priority)):
            why = "it is draining" if status.closed else "it is at --max-requests"
            raise EngineRefusal(429, why)
        num_tokens = len(request.token_ids) or len(request.http.body) // openai_api.BYTES_PER_TOKEN
        with status.running(), status.prefilling(num_tokens):
            return await self._from_engine(request, context, on_end)

    async def _from_engine(
        self, request: pb.PrefillRequest, context: rpc.Context, on_end: contextlib.ExitStack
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
                await context.write(early.result())
        raise EngineRefusal(502, f"its engine has been silent for {self._peer_timeout_s:g} s")
