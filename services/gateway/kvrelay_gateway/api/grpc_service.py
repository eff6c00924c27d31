import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus

import grpc
import msgspec

from kvrelay.openai_api import CHAT, COMPLETIONS, MODELS, REQUEST_ID_HEADER, Headers
from kvrelay.rpc import Context
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceServicer
from kvrelay_gateway.api import translate
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.api.metrics import Metrics
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.forward import forward
from kvrelay_gateway.history import HistoryEntry
from kvrelay_gateway.relay.pool import RelayPool, Request

# Turns the JSON of one server-sent event into a streaming call's message.
ToChunk = Callable[[translate.Json], object]

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.INVALID_ARGUMENT,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
}
# A status travels in a header, and gRPC drops a call whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000


@dataclass
class GrpcService(GatewayServiceServicer):
    """Turns each GatewayService call into the HTTP request that means the same, and forwards it."""

    pool: RelayPool
    history: deque[HistoryEntry]
    admission: Admission
    metrics: Metrics

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._statuses(COMPLETIONS, context):
            body = translate.generate_body(request, stream=False)
            response = await self._forward(COMPLETIONS, body, context)
            return translate.generate_response(msgspec.json.decode(response))

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateStreamRequest, context: Context
    ) -> None:
        async with self._statuses(COMPLETIONS, context):
            body = translate.generate_body(request.request, stream=True)
            await self._forward(COMPLETIONS, body, context, translate.generate_chunk)

    async def Chat(self, request: pb.ChatRequest, context: Context) -> pb.ChatResponse:
        async with self._statuses(CHAT, context):
            body = translate.chat_body(request, stream=False)
            response = await self._forward(CHAT, body, context)
            return translate.chat_response(msgspec.json.decode(response))

    async def ChatStream(  # type: ignore[override]
        self, request: pb.ChatStreamRequest, context: Context
    ) -> None:
        async with self._statuses(CHAT, context):
            body = translate.chat_body(request.request, stream=True)
            await self._forward(CHAT, body, context, translate.chat_chunk)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        async with self._statuses(MODELS, context):
            status, body = await self.pool.list_models(_headers(context))
            if status != HTTPStatus.OK:
                raise _WorkerError(status, body)
            return translate.models_response(msgspec.json.decode(body))

    @contextlib.asynccontextmanager
    async def _statuses(self, path: str, context: Context) -> AsyncIterator[None]:
        """Counts the call, and ends it with the gRPC status that matches an HTTP error."""
        try:
            yield
        except (ApiError, _WorkerError) as error:
            self.metrics.responded("grpc", path, error.status)
            message = str(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
            await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), message)
        else:
            self.metrics.responded("grpc", path, HTTPStatus.OK)

    async def _forward(
        self, path: str, body: bytes, context: Context, to_chunk: ToChunk | None = None
    ) -> bytes:
        """Streams the response to the client if `to_chunk` is given, and otherwise returns it."""
        request = Request("POST", path, _headers(context), body)
        client = _GrpcWriter(context, to_chunk)
        entry = HistoryEntry(self.history, path, request.headers)
        context.set_trailing_metadata([(REQUEST_ID_HEADER.decode(), entry.request_id)])
        with contextlib.closing(entry), self.admission.request() as hold:
            hold(len(body))
            await forward(request, client, self.pool, entry)
        if client.status != HTTPStatus.OK:
            raise _WorkerError(client.status, client.unsent)
        return client.unsent


class _GrpcWriter:
    """The ClientWriter for a gRPC client. It sends a stream's events, and keeps any other body."""

    def __init__(self, context: Context, to_chunk: ToChunk | None) -> None:
        self.status, self.unsent = 0, b""
        self._context, self._to_chunk = context, to_chunk

    async def start(self, status: int, headers: Headers) -> None:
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
                    await self._context.write(self._to_chunk(event))

    def write_at_once(self, part: bytes) -> bool:
        return False  # Every gRPC write has to be awaited.


class _WorkerError(Exception):
    """An error that a worker's vLLM answered with."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = HTTPStatus(status)
        try:
            super().__init__(msgspec.json.decode(body)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            super().__init__(body.decode(errors="replace"))


def _headers(context: Context) -> Headers:
    metadata = context.invocation_metadata() or ()
    headers = [(key.encode(), value.encode()) for key, value in metadata if isinstance(value, str)]
    return [(b"content-type", b"application/json"), *headers]
