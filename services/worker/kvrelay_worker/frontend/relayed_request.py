"""One relayed HTTP request, played to an ASGI application."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from kvrelay import openai_api
from kvrelay.v1.worker_pb2 import Event, Header, Start
from kvrelay_worker.frontend.journal import Diverged, Journal
from kvrelay_worker.frontend.timeline import Timeline

log = logging.getLogger(__name__)

# A client that reads nothing for this long loses its place. If it reads again, its stream moves.
_STALL_S = 120.0
# Turns of the loop between an output and its write.
_FLUSH_TURNS = 8

AsgiMessage = MutableMapping[str, Any]
AsgiApp = Callable[
    [AsgiMessage, Callable[[], Awaitable[AsgiMessage]], Callable[[AsgiMessage], Awaitable[None]]],
    Awaitable[None],
]


class Exchange:
    def __init__(
        self,
        exchange_id: int,
        start: Start,
        emit: Callable[[Event], None],
        journal: Journal,
        engine_is_dead: Callable[[], bool],
    ) -> None:
        self.journal = journal
        self.timeline = Timeline(start.origin)
        self.status = 0
        self._engine_is_dead = engine_is_dead
        self._is_stream = False
        self._id = exchange_id
        self._start = start
        self._emit = emit
        self._body_read = False
        self._window_bytes = start.window_bytes
        self._window_changed = asyncio.Event()
        self._over = asyncio.Event()

    async def run(self, app: AsgiApp) -> None:
        if self._start.path not in openai_api.INFERENCE_ROUTES:
            self._emit(Event(exchange_id=self._id, status=404, end=True))
            return
        try:
            await app(self._scope(), self._receive, self._send)
        except Exception:
            log.exception("%s failed", self._start.path)
        self.give_up()

    def give_up(self) -> None:
        """Has the gateway take the request to another worker."""
        self._end(Event(broken=True))

    def refuse(self) -> None:
        self._end(Event(overloaded=True))

    def fail(self, status: HTTPStatus, message: str) -> None:
        body = openai_api.error_body(status, message)
        if self.status:
            self._end(Event(body=openai_api.last_events(self._start.path, body), end=True))
        else:
            self.status = status
            json = Header(name=b"content-type", value=b"application/json")
            self._end(Event(status=status, headers=[json], body=body, end=True))

    def diverged(self, why: Diverged) -> None:
        message = (
            f"The decode worker was lost mid-answer, and the next could not retrace it: {why}."
        )
        self.fail(HTTPStatus.BAD_GATEWAY, message)

    def cancel(self) -> None:
        """vLLM stops generating when it reads `http.disconnect`, not when its task is cancelled."""
        self.timeline.close()
        self._over.set()
        self._window_changed.set()

    def credit(self, size_bytes: int) -> None:
        self._window_bytes += size_bytes
        self._window_changed.set()

    def prefilled(self, worker_id: str = "") -> None:
        self._emit(Event(exchange_id=self._id, prefilled=True, prefilled_by=worker_id))

    async def flush(self) -> None:
        """Lets what has been sent so far reach the relay's socket."""
        for _ in range(_FLUSH_TURNS):
            await asyncio.sleep(0)

    def _end(self, event: Event) -> None:
        if not self._over.is_set():
            event.exchange_id = self._id
            self.cancel()
            event.stages.extend(self.timeline.stages)
            self._emit(event)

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
        if self._engine_is_dead():
            self.give_up()  # vLLM is about to report that as this request's error.
        if self._over.is_set():
            return
        if message["type"] == "http.response.start":
            self.status, self._is_stream = (
                message["status"],
                openai_api.is_event_stream(message["headers"]),
            )
            headers = [Header(name=name, value=value) for name, value in message["headers"]]
            self._emit(Event(exchange_id=self._id, status=message["status"], headers=headers))
            return
        body = message.get("body", b"")
        await (self._send_event(body) if self._is_stream else self._send_in_parts(body))
        if not message.get("more_body"):
            self._end(Event(end=True))

    async def _send_event(self, event: bytes) -> None:
        """In one part, so that a client never has half of one."""
        try:
            event, journal = self.journal.pass_event(event)
        except Diverged as why:
            self.diverged(why)
            return
        if event:
            await self._send_part(event, journal)
        else:
            await asyncio.sleep(0)  # Dropping a long stream's events must not hold up the others.

    async def _send_in_parts(self, body: bytes) -> None:
        size = self._start.window_bytes or len(body) + 1
        for offset in range(0, len(body), size):
            await self._send_part(body[offset : offset + size], b"")

    async def _send_part(self, part: bytes, journal: bytes) -> None:
        """Waits while the window is shut, so a slow client holds up only its own request."""
        while self._window_bytes <= 0 and not self._over.is_set():
            self._window_changed.clear()
            try:
                await asyncio.wait_for(self._window_changed.wait(), _STALL_S)
            except TimeoutError:
                self.give_up()
        if not self._over.is_set():
            self._window_bytes -= len(part)
            self._emit(Event(exchange_id=self._id, body=part, journal=journal))
