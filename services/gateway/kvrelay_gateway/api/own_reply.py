"""Sends the responses that the gateway makes itself, with the headers that a worker's have."""

import uuid
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.middleware.cors import CORSMiddleware

from kvrelay.serving_api.openai_api import CLIENT_ID_HEADER, REQUEST_ID_HEADER, Headers
from kvrelay.v1.fleet_pb2 import HttpSettings

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

HTML = "text/html; charset=utf-8"
_ERROR_HEADERS: dict[int, Headers] = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.REQUEST_TIMEOUT: [(b"connection", b"close")],
    HTTPStatus.TOO_MANY_REQUESTS: [(b"retry-after", b"1")],
    HTTPStatus.SERVICE_UNAVAILABLE: [(b"retry-after", b"1")],
}


class Reply(NamedTuple):
    """A whole response that the gateway makes itself."""

    body: bytes
    status: int = HTTPStatus.OK
    content_type: str = "application/json"
    headers: Sequence[tuple[bytes, bytes]] = ()


def gateway_headers(status: int, request_id: str) -> Headers:
    """The headers that the gateway adds to every response, whoever made it."""
    return [*_ERROR_HEADERS.get(status, ()), (REQUEST_ID_HEADER, request_id.encode())]


async def send_reply(
    reply: Reply,
    request_id: str,
    settings: HttpSettings,
    scope: Message,
    receive: Receive,
    send: Send,
) -> None:
    """Sends a reply, with the CORS and request id headers that the workers' vLLM would add.

    As in vLLM, a browser's preflight request gets the CORS middleware's answer instead.
    """

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        kind = reply.content_type.encode()
        size = b"%d" % len(reply.body)
        headers = [(b"content-type", kind), (b"content-length", size), *reply.headers]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def send_with_ids(message: Message) -> None:
        if headers := message.get("headers"):
            headers += gateway_headers(message["status"], request_id)
            if settings.enable_request_id_headers:
                given = dict(scope["headers"]).get(CLIENT_ID_HEADER)
                headers.append((CLIENT_ID_HEADER, given or uuid.uuid4().hex.encode()))
        await send(message)

    with_cors = CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=settings.allowed_methods,
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
    )
    await with_cors(scope, receive, send_with_ids)
