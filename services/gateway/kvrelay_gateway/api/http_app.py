"""The gateway's HTTP routes, as a bare ASGI application: a framework would cost more per chunk."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping
from http import HTTPStatus
from importlib import resources
from typing import Any, NamedTuple, Protocol

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from kvrelay import openai_api
from kvrelay.discovery.reader import RegistryReader
from kvrelay.fleet_document import fleet_document
from kvrelay.limits import MAX_BODY_BYTES
from kvrelay.network import Network
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.api.metrics import Metrics
from kvrelay_gateway.errors import ApiError, too_large
from kvrelay_gateway.forward import Answer
from kvrelay_gateway.relay.pool import Request, Router

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_STATUS_PAGE = resources.files("kvrelay_gateway.api").joinpath("status.html").read_bytes()
# These say nothing of the fleet, and probes and browsers send no key.
_OPEN_ROUTES = ("/", "/health", "/ready")
_BODY_STALL_S = 60.0
CONNECTION = "kvrelay.connection"
_ERROR_HEADERS: dict[int, openai_api.Headers] = {
    HTTPStatus.UNAUTHORIZED: [(b"www-authenticate", b"Bearer")],
    HTTPStatus.TOO_MANY_REQUESTS: [(b"retry-after", b"1")],
    HTTPStatus.SERVICE_UNAVAILABLE: [(b"retry-after", b"1")],
}


class Connection(Protocol):
    """In the scope, under CONNECTION. Plain ASGI would need a task's turn for each of these."""

    def write_at_once(self, part: bytes) -> bool:
        """Sends a part of the body, or returns False if that would have to wait."""

    async def unless_lost(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels the work if the client leaves."""


class Page(NamedTuple):
    body: bytes
    status: int = HTTPStatus.OK
    content_type: str = "application/json"


class HttpApi:
    def __init__(
        self,
        router: Router,
        registry: RegistryReader,
        metrics: Metrics,
        admission: Admission,
        public: Network,
    ) -> None:
        self._admission = admission
        self._public = public
        self._router = router
        self._registry = registry
        self._metrics = metrics
        self._pages: dict[str, Callable[[Message], Awaitable[Page]]] = {
            "/": self._status_page,
            "/health": self._health,
            "/ready": self._ready,
            "/metrics": self._metrics_page,
            "/fleet": self._fleet,
            openai_api.MODELS: self._models,
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        try:
            if self._public.tokens and path not in _OPEN_ROUTES:
                self._check_key(scope)
            if path in openai_api.INFERENCE_ROUTES and method in ("POST", "OPTIONS"):
                await self._infer(scope, receive, send)
            elif path in self._pages and method in ("GET", "HEAD"):
                await _send_page(send, await self._pages[path](scope))
            elif path in self._pages or path in openai_api.INFERENCE_ROUTES:
                raise ApiError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} does not take {method}.")
            else:
                raise ApiError(HTTPStatus.NOT_FOUND, "The gateway has no such route.")
        except ApiError as error:
            if path in openai_api.INFERENCE_ROUTES:
                self._metrics.responded("http", path, error.status)
            await _send_page(send, Page(error.body(), error.status))

    def _check_key(self, scope: Message) -> None:
        headers = dict(scope["headers"])
        # A browser sends no key with the question that it asks before a request.
        is_preflight = scope["method"] == "OPTIONS" and b"access-control-request-method" in headers
        shown = headers.get(b"authorization") or b"Bearer " + headers.get(b"x-api-key", b"")
        if not (is_preflight or self._public.admits(shown)):
            raise ApiError(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")

    async def _infer(self, scope: Message, receive: Receive, send: Send) -> None:
        method, headers = scope["method"], scope["headers"]
        if int(dict(headers).get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise too_large()
        with self._admission.request() as hold:
            body = await _read_body(receive, hold) if method == "POST" else b""
            if body is not None:
                request = Request(method, scope["path"], headers, body)
                connection: Connection = scope[CONNECTION]
                await connection.unless_lost(self._forward(request, send, connection))

    async def _forward(self, request: Request, send: Send, connection: Connection) -> None:
        with contextlib.closing(Answer(self._router, request)) as answer:
            await answer.begin()
            self._metrics.responded("http", request.path, answer.status)
            headers = answer.headers + _ERROR_HEADERS.get(answer.status, [])
            headers.append((openai_api.REQUEST_ID_HEADER, answer.request_id.encode()))
            await send({"type": "http.response.start", "status": answer.status, "headers": headers})
            answer.shortcut = connection.write_at_once
            await _send_body(request.path, answer, send)

    async def _status_page(self, scope: Message) -> Page:
        return Page(_STATUS_PAGE, content_type="text/html; charset=utf-8")

    async def _health(self, scope: Message) -> Page:
        return Page(b'{"status":"alive"}')

    async def _ready(self, scope: Message) -> Page:
        if not self._router.fleet.num_usable_decoders():
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "No decode worker is ready.")
        return Page(b'{"status":"ready"}')

    async def _metrics_page(self, scope: Message) -> Page:
        return Page(self._metrics.text(), content_type=CONTENT_TYPE_LATEST)

    async def _fleet(self, scope: Message) -> Page:
        handoffs = await self._registry.handoffs()
        members = [view.member for view in self._router.fleet.workers.values()]
        own = {
            "requests": self._router.history.document(),
            "time_unix_ms": round(time.time() * 1000),
        }
        return Page(msgspec.json.encode(fleet_document(members, handoffs) | own))

    async def _models(self, scope: Message) -> Page:
        status, body = await self._router.models(scope["headers"])
        return Page(body, status)


async def _read_body(receive: Receive, hold: Callable[[int], None]) -> bytes | None:
    """None if the client left first."""
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(_BODY_STALL_S):
                message = await receive()
        except TimeoutError:
            cause = f"No more of the request's body came for {_BODY_STALL_S:g} s."
            raise ApiError(HTTPStatus.REQUEST_TIMEOUT, cause) from None
        if message["type"] != "http.request":
            return None
        hold(len(message["body"]))
        body += message["body"]
        if not message.get("more_body"):
            return bytes(body)


async def _send_body(path: str, answer: Answer, send: Send) -> None:
    try:
        while not answer.finished:
            body = await answer.read()
            await send(
                {"type": "http.response.body", "body": body, "more_body": not answer.finished}
            )
    except ApiError as error:
        await send(
            {"type": "http.response.body", "body": openai_api.last_events(path, error.body())}
        )


async def _send_page(send: Send, page: Page) -> None:
    headers = [
        (b"content-type", page.content_type.encode()),
        (b"content-length", b"%d" % len(page.body)),
        *_ERROR_HEADERS.get(page.status, []),
    ]
    await send({"type": "http.response.start", "status": page.status, "headers": headers})
    await send({"type": "http.response.body", "body": page.body})
