"""One relayed HTTP request, played to an ASGI application."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from kvrelay.routes import INFERENCE_ROUTES
from kvrelay.v1.worker_pb2 import Event, Header, Start

log = logging.getLogger(__name__)

AsgiMessage = MutableMapping[str, Any]
AsgiApp = Callable[
    [AsgiMessage, Callable[[], Awaitable[AsgiMessage]], Callable[[AsgiMessage], Awaitable[None]]],
    Awaitable[None],
]


class Exchange:
    def __init__(self, exchange_id: int, start: Start, emit: Callable[[Event], None]) -> None:
        self._id = exchange_id
        self._start = start
        self._emit = emit
        self._body_read = False
        self._window_bytes = start.window_bytes
        self._window_changed = asyncio.Event()
        self._over = asyncio.Event()

    async def run(self, app: AsgiApp) -> None:
        if self._start.path not in INFERENCE_ROUTES:
            self._emit(Event(exchange_id=self._id, status=404, end=True))
            return
        try:
            await app(self._scope(), self._receive, self._send)
        except Exception:
            log.exception("%s failed", self._start.path)
        if not self._over.is_set():
            self._emit(Event(exchange_id=self._id, broken=True))

    def cancel(self) -> None:
        """vLLM stops generating when it reads `http.disconnect`, not when its task is cancelled."""
        self._over.set()
        self._window_changed.set()

    def credit(self, size_bytes: int) -> None:
        self._window_bytes += size_bytes
        self._window_changed.set()

    def prefilled(self) -> None:
        self._emit(Event(exchange_id=self._id, prefilled=True))

    def _scope(self) -> AsgiMessage:
        return {
            "type": "http",
            # From 2.4 on, Starlette no longer listens for a disconnect while it streams.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "method": self._start.method,
            "path": self._start.path,
            "raw_path": self._start.path.encode(),
            "query_string": b"",
            "root_path": "",
            "headers": [(header.name, header.value) for header in self._start.headers],
        }

    async def _receive(self) -> AsgiMessage:
        if not self._body_read:
            self._body_read = True
            return {"type": "http.request", "body": self._start.body, "more_body": False}
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: AsgiMessage) -> None:
        if self._over.is_set():
            return
        if message["type"] == "http.response.start":
            headers = [Header(name=name, value=value) for name, value in message["headers"]]
            self._emit(Event(exchange_id=self._id, status=message["status"], headers=headers))
        else:
            await self._send_body(message.get("body", b""), not message.get("more_body"))

    async def _send_body(self, body: bytes, is_last: bool) -> None:
        """Waits while the window is shut, so a slow client holds up only its own request."""
        sent = 0
        while not self._over.is_set():
            if sent < len(body) and not self._window_bytes:
                self._window_changed.clear()
                await self._window_changed.wait()
                continue
            part = body[sent : sent + self._window_bytes]
            sent += len(part)
            self._window_bytes -= len(part)
            end = is_last and sent == len(body)
            self._emit(Event(exchange_id=self._id, body=part, end=end))
            if end:
                self._over.set()
            if sent == len(body):
                return
