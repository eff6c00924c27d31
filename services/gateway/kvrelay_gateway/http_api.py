"""The gateway's HTTP routes, as a bare ASGI application: a framework would cost more per chunk."""

import contextlib
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from importlib import resources
from typing import Any, NamedTuple

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from kvrelay import routes
from kvrelay.fleet import fleet_document
from kvrelay.rpc import MAX_BODY_BYTES
from kvrelay.tasks import until_first
from kvrelay_gateway.errors import ApiError, too_large
from kvrelay_gateway.metrics import Metrics
from kvrelay_gateway.registry import RegistryReader
from kvrelay_gateway.relay import Exchange, WorkerLost
from kvrelay_gateway.router import Request, Router, lost_worker_error

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_STATUS_PAGE = resources.files("kvrelay_gateway").joinpath("status.html").read_bytes()


class Page(NamedTuple):
    body: bytes
    status: int = HTTPStatus.OK
    content_type: str = "application/json"


class HttpApi:
    def __init__(self, router: Router, registry: RegistryReader, metrics: Metrics) -> None:
        self._router = router
        self._registry = registry
        self._metrics = metrics
        self._pages: dict[str, Callable[[Message], Awaitable[Page]]] = {
            "/": self._status_page,
            "/health": self._health,
            "/ready": self._ready,
            "/metrics": self._metrics_page,
            "/fleet": self._fleet,
            routes.MODELS: self._models,
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        try:
            if path in routes.INFERENCE_ROUTES and method in ("POST", "OPTIONS"):
                await self._infer(scope, receive, send)
            elif path in self._pages and method in ("GET", "HEAD"):
                await _send_page(send, await self._pages[path](scope))
            elif path in self._pages or path in routes.INFERENCE_ROUTES:
                raise ApiError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} does not take {method}.")
            else:
                raise ApiError(HTTPStatus.NOT_FOUND, "The gateway has no such route.")
        except ApiError as error:
            if path in routes.INFERENCE_ROUTES:
                self._metrics.responded("http", path, error.status)
            await _send_page(send, Page(error.body(), error.status))

    async def _infer(self, scope: Message, receive: Receive, send: Send) -> None:
        body = await _read_body(receive)
        if body is not None:
            request = Request(scope["method"], scope["path"], scope["headers"], body)
            # With the body read, the next message can only be that the client has left.
            await until_first(self._forward(request, send), _next_message(receive))

    async def _forward(self, request: Request, send: Send) -> None:
        exchange = await self._router.send(request)
        with contextlib.closing(exchange):
            self._metrics.responded("http", request.path, exchange.status)
            start = {"status": exchange.status, "headers": exchange.headers}
            await send({"type": "http.response.start", **start})
            await _send_body(exchange, send)

    async def _status_page(self, scope: Message) -> Page:
        return Page(_STATUS_PAGE, content_type="text/html; charset=utf-8")

    async def _health(self, scope: Message) -> Page:
        return Page(b'{"status":"alive"}')

    async def _ready(self, scope: Message) -> Page:
        if not self._router.fleet.decoders():
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "No decode worker is ready.")
        return Page(b'{"status":"ready"}')

    async def _metrics_page(self, scope: Message) -> Page:
        return Page(self._metrics.text(), content_type=CONTENT_TYPE_LATEST)

    async def _fleet(self, scope: Message) -> Page:
        handoffs = await self._registry.handoffs()
        members = [view.member for view in self._router.fleet.workers.values()]
        return Page(msgspec.json.encode(fleet_document(members, handoffs)))

    async def _models(self, scope: Message) -> Page:
        status, body = await self._router.models(scope["headers"])
        return Page(body, status)


async def _next_message(receive: Receive) -> None:
    await receive()


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left first."""
    parts, size_bytes = [], 0
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        size_bytes += len(parts[-1])
        if size_bytes > MAX_BODY_BYTES:
            raise too_large()
        if not message.get("more_body"):
            return b"".join(parts)
    return None


async def _send_body(exchange: Exchange, send: Send) -> None:
    body, more = b"", True
    try:
        while more:
            body = await exchange.read()
            more = not exchange.finished
            await send({"type": "http.response.body", "body": body, "more_body": more})
    except WorkerLost as lost:
        # Any other response is left unfinished, which its client sees for itself.
        if dict(exchange.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            gap = b"" if body.endswith(b"\n\n") or not body else b"\n\n"
            event = b"%sdata: %s\n\ndata: [DONE]\n\n" % (gap, lost_worker_error(lost).body())
            await send({"type": "http.response.body", "body": event})


async def _send_page(send: Send, page: Page) -> None:
    headers = [
        (b"content-type", page.content_type.encode()),
        (b"content-length", b"%d" % len(page.body)),
    ]
    if page.status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers.append((b"retry-after", b"1"))
    await send({"type": "http.response.start", "status": page.status, "headers": headers})
    await send({"type": "http.response.body", "body": page.body})
