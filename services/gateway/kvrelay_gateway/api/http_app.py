"""The gateway's HTTP routes, as a bare ASGI application: a framework would cost more per chunk."""

import asyncio
import io
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote

from kvrelay.net.network import Network
from kvrelay.serving_api import limits, openai_api, routes
from kvrelay_gateway.api.admission import Admission, Hold, cost_of_body
from kvrelay_gateway.api.own_reply import Message, Receive, Reply, Send, gateway_headers, send_reply
from kvrelay_gateway.api.own_routes import PAGES
from kvrelay_gateway.api.pages import Pages
from kvrelay_gateway.api.uvicorn_adapter import CONNECTION, Connection
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.forward import forward
from kvrelay_gateway.monitoring.history import HistoryEntry, new_request_id
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.target import Request


class _HttpWriter:
    """The ClientWriter for an HTTP client. It passes the worker's bytes on as they are."""

    def __init__(self, send: Send, connection: Connection) -> None:
        self.request_id = new_request_id()
        self.started = False
        self.write_at_once = connection.write_at_once
        self.connection = connection
        self._send = send

    def start(self, status: int, headers: openai_api.Headers, has_part: bool) -> Awaitable[None]:
        self.started = True
        if has_part:
            self.connection.hold_head()
        headers = headers + gateway_headers(status, self.request_id)
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, part: bytes, is_last: bool) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": part, "more_body": not is_last})


@dataclass
class HttpApp:
    """Checks the API key, passes vLLM's routes to `forward`, and answers the rest itself."""

    pool: RelayPool
    monitor: Monitor
    admission: Admission
    pages: Pages
    public: Network

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        settings = self.pool.fleet.http_settings
        path = scope["path"]
        root_path = settings.root_path.rstrip("/")
        if root_path and path.startswith(root_path + "/"):
            path = path.removeprefix(root_path)
        # Left in the scope, it would keep the request in a cycle until the collector runs.
        client = _HttpWriter(send, scope.pop(CONNECTION))
        reply = None
        try:
            if path not in PAGES and (route := routes.relayed(path)):
                with self.monitor.request(
                    "http", route, scope["headers"], client.request_id
                ) as entry:
                    self._check(scope, route.is_open)
                    reply = await self._relay(route, path, scope, receive, client, entry)
            else:
                reply = await self._own_reply(path, scope, root_path)
        except ApiError as error:
            if client.started:
                await client.write(openai_api.last_events(path, error.body()), is_last=True)
            else:
                reply = Reply(error.body(), error.status)
        if reply:
            await send_reply(reply, client.request_id, settings, scope, receive, send)

    def _check(self, scope: Message, is_open: bool) -> None:
        """Refuses a request with too many headers, or without the API key that it needs."""
        if len(scope["headers"]) > limits.MAX_HEADERS:
            message = f"The request has over {limits.MAX_HEADERS} headers."
            raise ApiError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        if self.public.tokens and not is_open:
            headers = dict(scope["headers"])
            # A browser sends no key with a CORS preflight request.
            is_preflight = (
                scope["method"] == "OPTIONS" and b"access-control-request-method" in headers
            )
            shown = headers.get(b"authorization") or b"Bearer " + headers.get(b"x-api-key", b"")
            if not (is_preflight or self.public.admits(shown)):
                raise ApiError(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")

    async def _own_reply(self, path: str, scope: Message, root_path: str) -> Reply:
        """Answers any request that is not relayed. Raises ApiError."""
        # The status page needs its slash, since its links are relative.
        meant = "/" if path == root_path else path.rstrip("/") or "/"
        route = PAGES.get(meant) or routes.relayed(meant)
        self._check(scope, bool(route and route.is_open))
        if meant != path and (route or meant in routes.REFUSALS):
            return _redirect(root_path + meant, scope["query_string"])
        if path in routes.REFUSALS:
            raise ApiError(HTTPStatus.FORBIDDEN, routes.REFUSALS[path])
        if path not in PAGES:
            raise ApiError(HTTPStatus.NOT_FOUND, "The gateway has no such route.")
        if scope["method"] not in ("GET", "HEAD") and (scope["method"], path) != ("POST", "/ping"):
            raise _wrong_method(path, scope)
        return await self.pages.get(path, scope["query_string"])

    async def _relay(
        self,
        route: routes.Route,
        path: str,
        scope: Message,
        receive: Receive,
        client: _HttpWriter,
        entry: HistoryEntry,
    ) -> Reply | None:
        """Has a decode worker answer the client.

        Returns a reply only if the gateway must send one of its own instead.
        """
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        headers = scope["headers"]
        if method not in (route.method, "OPTIONS"):
            raise _wrong_method(route.name, scope)
        if path == openai_api.MODELS and method == "GET":
            return await self._list_models(headers, client, entry)
        # This raises for a body that is too large, before any of it is read.
        cost_of_body(int(dict(headers).get(b"content-length", 0)))
        with self.admission.request(headers) as hold:
            body = await _read_body(receive, client.connection, hold) if method == "POST" else b""
            if body is not None:
                ids = entry.request_id, entry.span.traceparent
                request = Request(method, path, headers, body, scope["query_string"], *ids)
                with self.admission.ranked(request, self.pool.fleet):
                    work = forward(request, client, self.pool, self.monitor, entry)
                    await client.connection.cancel_if_lost(work)
        return None

    async def _list_models(
        self, headers: openai_api.Headers, client: _HttpWriter, entry: HistoryEntry
    ) -> Reply | None:
        response = await self.pool.list_models(headers)
        entry.status = response.status
        entry.is_whole = True
        if not response.headers:  # No worker answered.
            return Reply(response.body, response.status)
        await client.start(response.status, response.headers, has_part=True)
        await client.write(response.body, is_last=True)
        return None


def _redirect(path: str, query: bytes) -> Reply:
    """A 307 to one of the gateway's routes. It names no host, so it cannot lead to another."""
    location = b"/" + quote(path.lstrip("/")).encode() + (b"?" + query if query else b"")
    return Reply(b"", HTTPStatus.TEMPORARY_REDIRECT, "text/plain", [(b"location", location)])


def _wrong_method(path: str, scope: Message) -> ApiError:
    return ApiError(HTTPStatus.METHOD_NOT_ALLOWED, f"{path} does not take {scope['method']}.")


async def _read_body(receive: Receive, connection: Connection, hold: Hold) -> bytes | None:
    """Reads a request's body. None if the client leaves before it has sent it all."""
    until_s = time.monotonic() + limits.BODY_DEADLINE_S
    # A BytesIO returns its bytes without a copy, and closing it frees them even while an error's
    # traceback refers to it.
    with io.BytesIO() as body:
        while True:
            if connection.has_whole_body:
                message = await receive()
            else:
                message = await _receive_in_time(receive, until_s)
            if message["type"] != "http.request":
                return None
            hold(cost_of_body(body.tell() + len(message["body"])))
            body.write(message["body"])
            if not message.get("more_body"):
                return body.getvalue()


async def _receive_in_time(receive: Receive, until_s: float) -> Message:
    """Waits for the next part of a body. Raises ApiError."""
    try:
        async with asyncio.timeout(min(limits.BODY_STALL_S, until_s - time.monotonic())):
            return await receive()
    except TimeoutError:
        cause = (
            f"The request's body stalled for {limits.BODY_STALL_S} s,"
            f" or took over {limits.BODY_DEADLINE_S} s."
        )
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, cause) from None
