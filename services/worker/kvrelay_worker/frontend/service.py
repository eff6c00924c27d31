"""WorkerService, where requests enter a worker: `Relay` from gateways, `Prefills` from peers."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator
from http import HTTPStatus

import grpc

from kvrelay.net import rpc
from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.net.outbox import Outbox
from kvrelay.net.pipe import Pipe, PipeServer
from kvrelay.serving_api import openai_api, routes
from kvrelay.tasks import Tasks, until_first
from kvrelay.telemetry import logs
from kvrelay.telemetry.tracing import trace_id
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE
from kvrelay.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvrelay_worker.frontend.backend import Backend, EngineRefusal
from kvrelay_worker.frontend.migration.journal import Journal
from kvrelay_worker.frontend.peers.prefill_server import PrefillServer
from kvrelay_worker.frontend.prompt_news import PromptNews
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.role_switch import RoleSwitch

log = logging.getLogger(__name__)

_BEAT_INTERVAL_S = 1.0
_LEAVING_INTERVAL_S = 0.5
# The share of the peer timeout that an engine may be silent for. The rest is for noticing it.
_MAX_SILENT_SHARE = 0.7
_PREFILL_PATH = "/kvrelay.v1.WorkerService/Prefills"


def _size_bytes(event: pb.Event) -> int:
    return len(event.body.data) or event.ByteSize()


class WorkerService(WorkerServiceServicer):
    """The gRPC service of one backend. See worker.proto."""

    def __init__(
        self, backend: Backend, network: Network, unlogged_paths: str | None = None
    ) -> None:
        self._backend = backend
        self._network = network
        self._pipes = PipeServer(network)
        self._is_logged = logs.path_filter(unlogged_paths)
        self._status = backend.status
        self._peer_timeout_s = network.peer_timeout_s
        self._tasks = Tasks()
        self._requests: set[RelayedRequest] = set()
        self._role_switch = RoleSwitch(backend, self._requests)
        self._news = PromptNews()

    @contextlib.asynccontextmanager
    async def serving(
        self, address: Address, request_port: int = 0
    ) -> AsyncIterator[tuple[rpc.Server, Address]]:
        """Listens on both ports. Yields the gRPC server, not ready yet, and its address."""
        server = rpc.Server(pb.DESCRIPTOR, add_WorkerServiceServicer_to_server, self, self._network)
        async with self._pipes.listening(Address(address.host, request_port)):
            try:
                yield server, await server.start(address, is_ready=False)
            finally:
                await server.stop()

    async def Relay(self, request: pb.RelayRequest, context: rpc.Context) -> None:  # type: ignore[override]
        if not self._status.serves(ROLE_DECODE):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this is a prefill worker")
        async with self._pipes.offer(context, pb.RelayResponse, pb.Commands) as pipe:
            await self._relay(pipe)

    async def _relay(self, pipe: Pipe[pb.Commands]) -> None:
        """Serves one gateway's relay stream, with a task for each request on it."""
        outbox = Outbox(_size_bytes)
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

        def take(message: pb.Commands) -> None:
            for command in message.commands:
                obey(command)

        async def beat() -> None:
            """Sends heartbeats while the engine answers. If it returns, its streams move."""
            while not self._is_silent():
                if self._backend.silent_s() <= _BEAT_INTERVAL_S / 2:
                    pipe.write(pb.Events())  # A heartbeat is a message with no event.
                    outbox.hurry()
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
            writing = outbox.pour(pipe, lambda events: pb.Events(events=events))
            await until_first(pipe.read(take), writing, beat(), move_away())
        finally:
            self._news.forget(outbox.put)
            for request in running.values():
                request.cancel()

    async def Prefills(self, request: pb.PrefillsRequest, context: rpc.Context) -> None:  # type: ignore[override]
        # The registry can list this worker before the connector has told its front end.
        if self._backend.member().worker.incarnation not in ("", request.incarnation):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has restarted")
        server = PrefillServer(self._backend, self._peer_timeout_s, self._is_logged(_PREFILL_PATH))
        async with self._pipes.offer(context, pb.PrefillsResponse, pb.PrefillCommands) as pipe:
            await server.serve(pipe)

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
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal.cause)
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
