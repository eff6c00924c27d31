"""The gateway's HTTP routes, as a bare ASGI application: a framework would cost more per chunk."""

import asyncio
import contextlib
import io
import time
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from typing import Any, NamedTuple

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvrelay import limits, openai_api
from kvrelay.discovery.reader import RegistryReader
from kvrelay.fleet_document import fleet_document
from kvrelay.network import Network
from kvrelay_gateway.api.admission import Admission, Hold, cost_of_body
from kvrelay_gateway.api.metrics import Metrics
from kvrelay_gateway.api.uvicorn_adapter import CONNECTION, Connection
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.forward import forward
from kvrelay_gateway.history import HistoryEntry
from kvrelay_gateway.relay.pool import RelayPool, Request

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_STATUS_PAGE = resources.files("kvrelay_gateway.api").joinpath("status.html").read_bytes()
# These say nothing of the fleet, and probes and browsers send no key.
_OPEN_ROUTES = ("/", "/health", "/ready")
_PAGES = (*_OPEN_ROUTES, "/metrics", "/fleet", openai_api.MODELS)
_ERROR_HEADERS: dict[int, openai_api.Headers] = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.REQUEST_TIMEOUT: [(b"connection", b"close")],
    HTTPStatus.TOO_MANY_REQUESTS: [(b"retry-after", b"1")],
    HTTPStatus.SERVICE_UNAVAILABLE: [(b"retry-after", b"1")],
}


class Page(NamedTuple):
    """A whole response that the gateway makes itself."""

    body: bytes
    status: int = HTTPStatus.OK
    content_type: str = "application/json"


@dataclass
class HttpApp:
    """Checks the API key, passes inference requests to `forward`, and answers the rest itself."""

    pool: RelayPool
    history: deque[HistoryEntry]
    admission: Admission
    metrics: Metrics
    registry: RegistryReader
    public: Network

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        try:
            if len(scope["headers"]) > limits.MAX_HEADERS:
                message = f"The request has over {limits.MAX_HEADERS} headers."
                raise ApiError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
            if self.public.tokens and path not in _OPEN_ROUTES:
                self._check_key(scope)
            if path in openai_api.INFERENCE_ROUTES and method in ("POST", "OPTIONS"):
                await self._infer(scope, receive, send)
            elif path in _PAGES and method in ("GET", "HEAD"):
                await _send_page(send, await self._page(path, scope["headers"]))
            elif path in _PAGES or path in openai_api.INFERENCE_ROUTES:
                raise ApiError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} does not take {method}.")
            else:
                raise ApiError(HTTPStatus.NOT_FOUND, "The gateway has no such route.")
        except ApiError as error:
            if path in openai_api.INFERENCE_ROUTES:
                self.metrics.responded("http", path, error.status)
            await _send_page(send, Page(error.body(), error.status))

    def _check_key(self, scope: Message) -> None:
        headers = dict(scope["headers"])
        # A browser sends no key with a CORS preflight request.
        is_preflight = scope["method"] == "OPTIONS" and b"access-control-request-method" in headers
        shown = headers.get(b"authorization") or b"Bearer " + headers.get(b"x-api-key", b"")
        if not (is_preflight or self.public.admits(shown)):
            raise ApiError(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")

    async def _infer(self, scope: Message, receive: Receive, send: Send) -> None:
        method, headers = scope["method"], scope["headers"]
        cost_of_body(int(dict(headers).get(b"content-length", 0)))  # Refuses it before it comes.
        with self.admission.request(headers) as hold:
            body = await _read_body(receive, hold) if method == "POST" else b""
            if body is not None:
                request = Request(method, scope["path"], headers, body)
                connection: Connection = scope[CONNECTION]
                await connection.cancel_if_lost(self._forward(request, send, connection))

    async def _forward(self, request: Request, send: Send, connection: Connection) -> None:
        path = request.path
        with contextlib.closing(HistoryEntry(self.history, path, request.headers)) as entry:
            client = _HttpWriter(send, connection, self.metrics, path, entry.request_id)
            try:
                await forward(request, client, self.pool, entry)
            except ApiError as error:
                if not client.started:
                    raise
                await client.write(openai_api.last_events(path, error.body()), is_last=True)

    async def _page(self, path: str, headers: openai_api.Headers) -> Page:
        match path:
            case "/":
                return Page(_STATUS_PAGE, content_type="text/html; charset=utf-8")
            case "/health":
                return Page(b'{"status":"alive"}')
            case "/ready":
                if not self.pool.fleet.num_usable_decoders():
                    raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "No decode worker is ready.")
                return Page(b'{"status":"ready"}')
            case "/metrics":
                return Page(generate_latest(self.metrics), content_type=CONTENT_TYPE_LATEST)
            case "/fleet":
                handoffs = await self.registry.handoffs()
                document = fleet_document(self.pool.fleet.members(), handoffs)
                document["requests"] = [entry.document() for entry in self.history]
                document["time_unix_ms"] = round(time.time() * 1000)
                return Page(msgspec.json.encode(document))
        status, body = await self.pool.list_models(headers)
        return Page(body, status)


class _HttpWriter:
    """The ClientWriter for an HTTP client. It passes the worker's bytes on as they are."""

    def __init__(
        self, send: Send, connection: Connection, metrics: Metrics, path: str, request_id: str
    ) -> None:
        self.started = False
        self.write_at_once = connection.write_at_once
        self._send, self._metrics, self._path, self._request_id = send, metrics, path, request_id

    async def start(self, status: int, headers: openai_api.Headers) -> None:
        self.started = True
        self._metrics.responded("http", self._path, status)
        headers = headers + _ERROR_HEADERS.get(status, [])
        headers.append((openai_api.REQUEST_ID_HEADER, self._request_id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, part: bytes, is_last: bool) -> None:
        await self._send({"type": "http.response.body", "body": part, "more_body": not is_last})


async def _read_body(receive: Receive, hold: Hold) -> bytes | None:
    """Returns None if the client leaves before it has sent the whole body."""
    until_s = time.monotonic() + limits.BODY_DEADLINE_S
    # It gives up its bytes without a copy. Closing it frees them even while an error refers to it.
    with io.BytesIO() as body:
        while True:
            try:
                async with asyncio.timeout(min(limits.BODY_STALL_S, until_s - time.monotonic())):
                    message = await receive()
            except TimeoutError:
                cause = (
                    f"The request's body stalled for {limits.BODY_STALL_S} s,"
                    f" or took over {limits.BODY_DEADLINE_S} s."
                )
                raise ApiError(HTTPStatus.REQUEST_TIMEOUT, cause) from None
            if message["type"] != "http.request":
                return None
            hold(cost_of_body(body.tell() + len(message["body"])))
            body.write(message["body"])
            if not message.get("more_body"):
                return body.getvalue()


async def _send_page(send: Send, page: Page) -> None:
    headers = [
        (b"content-type", page.content_type.encode()),
        (b"content-length", b"%d" % len(page.body)),
        *_ERROR_HEADERS.get(page.status, []),
    ]
    await send({"type": "http.response.start", "status": page.status, "headers": headers})
    await send({"type": "http.response.body", "body": page.body})
