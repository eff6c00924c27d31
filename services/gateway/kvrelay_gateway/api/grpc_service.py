"""The gateway's gRPC API, which gateway.proto specifies."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import grpc
import msgspec
from google.protobuf.message import DecodeError, Message

from kvrelay.net.rpc import Context, Options
from kvrelay.serving_api import limits, routes
from kvrelay.serving_api.openai_api import CHAT, COMPLETIONS, MODELS, REQUEST_ID_HEADER, Headers
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay_gateway.api import translate
from kvrelay_gateway.api.admission import Admission, Hold, cost_of_body
from kvrelay_gateway.api.message_cost import cost_of_message
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.forward import forward
from kvrelay_gateway.monitoring.history import HistoryEntry, new_request_id
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.target import Request

# Turns the JSON of a response, or of one server-sent event, into a call's message.
ToMessage = Callable[[translate.Json], Message]

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.INVALID_ARGUMENT,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
}
# A status travels in a header, and gRPC drops a call whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000
# A larger request is translated on a thread, since it would hold up every stream.
_INLINE_BYTES = 16 << 10


@dataclass(frozen=True)
class _Method:
    """A call that generates, and the HTTP request that means the same."""

    path: str
    request_type: type[Message]
    to_body: Callable[[Any], bytes]
    to_message: ToMessage
    streams: bool = False


_METHODS = {
    "Generate": _Method(
        COMPLETIONS,
        pb.GenerateRequest,
        lambda request: translate.generate_body(request, stream=False),
        translate.generate_response,
    ),
    "GenerateStream": _Method(
        COMPLETIONS,
        pb.GenerateStreamRequest,
        lambda outer: translate.generate_body(outer.request, stream=True),
        translate.generate_chunk,
        streams=True,
    ),
    "Chat": _Method(
        CHAT,
        pb.ChatRequest,
        lambda request: translate.chat_body(request, stream=False),
        translate.chat_response,
    ),
    "ChatStream": _Method(
        CHAT,
        pb.ChatStreamRequest,
        lambda outer: translate.chat_body(outer.request, stream=True),
        translate.chat_chunk,
        streams=True,
    ),
}


def server_options() -> Options:
    """Gives gRPC connections the same deadlines as HTTP ones, for a handshake and for idling."""
    return [
        ("grpc.server_handshake_timeout_ms", limits.HEAD_DEADLINE_S * 1000),
        ("grpc.max_connection_idle_ms", limits.IDLE_DEADLINE_S * 1000),
    ]


@dataclass
class GrpcService:
    """Turns each GatewayService call into the HTTP request that means the same, and forwards it."""

    pool: RelayPool
    monitor: Monitor
    admission: Admission

    def add_to(self, server: grpc.aio.Server) -> None:
        """Serves each call as a stream of bytes, which on the wire is the same.

        A generated servicer would get a request only once it is whole and parsed, which is too
        late to admit it or to give it a deadline.
        """
        calls: dict[str, Any] = {
            name: functools.partial(self._generate, m) for name, m in _METHODS.items()
        }
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(call)
            for name, call in {**calls, "ListModels": self._list_models}.items()
        }
        name = pb.DESCRIPTOR.services_by_name["GatewayService"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    async def _generate(self, method: _Method, _: object, context: Context) -> None:
        path = method.path
        headers = _headers(context)
        async with self._recording(path, headers, context) as entry:
            with self.admission.request(headers) as hold:
                body = await _read_body(context, method, hold)
                request = Request(
                    "POST",
                    path,
                    headers,
                    body,
                    id=entry.request_id,
                    traceparent=entry.span.traceparent,
                )
                client = _GrpcWriter(context, method.to_message if method.streams else None)
                with self.admission.ranked(request, self.pool.fleet):
                    await forward(request, client, self.pool, self.monitor, entry)
                if client.status != HTTPStatus.OK:
                    raise _WorkerError(client.status, client.unsent)
                if not method.streams:
                    await _write(context, method.to_message(msgspec.json.decode(client.unsent)))

    async def _list_models(self, _: object, context: Context) -> None:
        headers = _headers(context)
        async with self._recording(MODELS, headers, context) as entry:
            response = await self.pool.list_models(headers)
            entry.status = response.status
            entry.is_whole = True
            if response.status != HTTPStatus.OK:
                raise _WorkerError(response.status, response.body)
            await _write(context, translate.models_response(msgspec.json.decode(response.body)))

    @contextlib.asynccontextmanager
    async def _recording(
        self, path: str, headers: Headers, context: Context
    ) -> AsyncIterator[HistoryEntry]:
        """Records the call, and ends it with the gRPC status that matches an HTTP error."""
        route = routes.relayed(path)
        request_id = new_request_id()
        assert route
        context.set_trailing_metadata([(REQUEST_ID_HEADER.decode(), request_id)])
        try:
            with self.monitor.request("grpc", route, headers, request_id) as entry:
                yield entry
        except ApiError as error:
            message = str(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
            # The status waits behind what the client has not read, and fails if that client leaves.
            with contextlib.suppress(grpc.aio.InternalError):
                await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), message)


async def _read_body(context: Context, method: _Method, hold: Hold) -> bytes:
    """Waits for the call's request, and returns its JSON. Raises ApiError."""
    try:
        async with asyncio.timeout(limits.BODY_DEADLINE_S):
            raw = await context.read()
    except TimeoutError:
        message = f"The request took over {limits.BODY_DEADLINE_S} s to arrive."
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, message) from None
    if not isinstance(raw, bytes):
        raise ApiError(HTTPStatus.BAD_REQUEST, "The call has no request.")

    def to_body() -> bytes:
        return method.to_body(method.request_type.FromString(raw))

    try:
        if len(raw) < _INLINE_BYTES:
            body = to_body()
        else:
            hold(cost_of_body(len(raw)))
            hold(await asyncio.to_thread(cost_of_message, raw, method.request_type))
            body = await asyncio.to_thread(to_body)
    except DecodeError as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, f"The request is malformed: {error}.") from None
    hold(cost_of_body(len(body)))
    return body


async def _write(context: Context, message: Message) -> None:
    try:
        async with asyncio.timeout(limits.UNREAD_DEADLINE_S):
            await context.write(message.SerializeToString())
    except TimeoutError:
        cause = f"The client read nothing for {limits.UNREAD_DEADLINE_S} s."
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, cause) from None


class _GrpcWriter:
    """The ClientWriter for a gRPC client. It sends a stream's events, and keeps any other body."""

    def __init__(self, context: Context, to_chunk: ToMessage | None) -> None:
        self.status = 0
        self.unsent = b""
        self._context = context
        self._to_chunk = to_chunk

    async def start(self, status: int, headers: Headers, has_part: bool) -> None:
        self.status = status

    async def write(self, part: bytes, is_last: bool) -> None:
        self.unsent += part
        if self._to_chunk and self.status == HTTPStatus.OK:
            *lines, self.unsent = self.unsent.split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    event = msgspec.json.decode(line[6:])
                    if "error" in event:  # This is how vLLM reports an error after a 200.
                        raise _WorkerError(event["error"]["code"], line[6:])
                    await _write(self._context, self._to_chunk(event))

    def write_at_once(self, part: bytes) -> bool:
        return False  # Every gRPC write has to be awaited.


class _WorkerError(ApiError):
    """An error that a worker's vLLM answered with."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            message = msgspec.json.decode(body)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = body.decode(errors="replace")
        known = next((one for one in HTTPStatus if one == status), None)
        super().__init__(known or HTTPStatus.INTERNAL_SERVER_ERROR, message)
        self.for_log = ""  # It may quote the prompt.


def _headers(context: Context) -> Headers:
    metadata = context.invocation_metadata() or ()
    headers = [(key.encode(), value.encode()) for key, value in metadata if isinstance(value, str)]
    return [(b"content-type", b"application/json"), *headers]
