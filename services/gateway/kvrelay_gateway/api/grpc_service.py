"""GatewayService: each call becomes the HTTP request that means the same."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from http import HTTPStatus

import grpc
import msgspec

from kvrelay import openai_api
from kvrelay.rpc import Context
from kvrelay.v1 import gateway_pb2 as pb
from kvrelay.v1.gateway_pb2_grpc import GatewayServiceServicer
from kvrelay_gateway.api import translate
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.api.metrics import Metrics
from kvrelay_gateway.api.translate import Json
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.forward import Answer
from kvrelay_gateway.relay.pool import Request, Router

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


class GrpcApi(GatewayServiceServicer):
    def __init__(self, router: Router, metrics: Metrics, admission: Admission) -> None:
        self._admission = admission
        self._router = router
        self._metrics = metrics

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._statuses(openai_api.COMPLETIONS, context):
            body = translate.generate_body(request, stream=False)
            async with self._answer(openai_api.COMPLETIONS, body, context) as answer:
                return translate.generate_response(msgspec.json.decode(await answer.read_all()))

    async def GenerateStream(  # type: ignore[override]
        self, request: pb.GenerateStreamRequest, context: Context
    ) -> None:
        async with self._statuses(openai_api.COMPLETIONS, context):
            body = translate.generate_body(request.request, stream=True)
            async with self._answer(openai_api.COMPLETIONS, body, context) as answer:
                async for event in _events(answer):
                    chunk = translate.generate_response(event)
                    await context.write(pb.GenerateStreamResponse(chunk=chunk))

    async def Chat(self, request: pb.ChatRequest, context: Context) -> pb.ChatResponse:
        async with self._statuses(openai_api.CHAT, context):
            body = translate.chat_body(request, stream=False)
            async with self._answer(openai_api.CHAT, body, context) as answer:
                return translate.chat_response(msgspec.json.decode(await answer.read_all()))

    async def ChatStream(  # type: ignore[override]
        self, request: pb.ChatStreamRequest, context: Context
    ) -> None:
        async with self._statuses(openai_api.CHAT, context):
            body = translate.chat_body(request.request, stream=True)
            async with self._answer(openai_api.CHAT, body, context) as answer:
                async for event in _events(answer):
                    await context.write(pb.ChatStreamResponse(chunk=translate.chat_response(event)))

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        async with self._statuses(openai_api.MODELS, context):
            status, body = await self._router.models(_headers(context))
            if status != HTTPStatus.OK:
                raise _worker_error(status, body)
            return translate.models_response(msgspec.json.decode(body))

    @contextlib.asynccontextmanager
    async def _statuses(self, path: str, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except ApiError as error:
            self._metrics.responded("grpc", path, error.status)
            message = str(error).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
            await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), message)
        else:
            self._metrics.responded("grpc", path, HTTPStatus.OK)

    @contextlib.asynccontextmanager
    async def _answer(self, path: str, body: bytes, context: Context) -> AsyncIterator[Answer]:
        answer = Answer(self._router, Request("POST", path, _headers(context), body))
        context.set_trailing_metadata([(openai_api.REQUEST_ID_HEADER.decode(), answer.request_id)])
        with contextlib.closing(answer), self._admission.request() as hold:
            hold(len(body))
            await answer.begin()
            if answer.status != HTTPStatus.OK:
                raise _worker_error(answer.status, await answer.read_all())
            yield answer


def _headers(context: Context) -> openai_api.Headers:
    metadata = context.invocation_metadata() or ()
    headers = [(key.encode(), value.encode()) for key, value in metadata if isinstance(value, str)]
    return [(b"content-type", b"application/json"), *headers]


def _worker_error(status: int, body: bytes) -> ApiError:
    try:
        message = msgspec.json.decode(body)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        message = body.decode(errors="replace")
    return ApiError(HTTPStatus(status), message)


async def _events(answer: Answer) -> AsyncGenerator[Json, None]:
    """The JSON of each server-sent event. vLLM reports an error after a 200 as one of them."""
    rest = b""
    while not answer.finished:
        *lines, rest = (rest + await answer.read()).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                event = msgspec.json.decode(line[6:])
                if "error" in event:
                    raise _worker_error(event["error"]["code"], line[6:])
                yield event
