"""Serves HTTP with uvicorn. Only this file uses uvicorn's internals; pyproject.toml bounds them."""

import asyncio
import contextlib
import functools
import logging
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kvrelay.net.network import Network
from kvrelay.serving_api import limits
from kvrelay.serving_api.limits import MAX_HEADER_BYTES
from kvrelay.tasks import is_set_within
from kvrelay_gateway.errors import ApiError

# The key of a request's Connection in its ASGI scope.
CONNECTION = "kvrelay.connection"
_UNREAD_CHECKS = 10
_TOO_LARGE = ApiError(
    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
    f"The request's headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB.",
).body()
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_TOO_LARGE), _TOO_LARGE)
)


class _HeadHolder:
    """Stands in for a response's transport, to send its head in one write with the next part."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        self._transport = cycle.transport
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
            return
        self._cycle.transport = self._transport
        self._transport.writelines((self._head, data))


class _Writes:
    """Writes all the chunks of one turn of the event loop together, at the next.

    Python runs faster when no system call comes between one chunk's handling and the next's.
    A request's task that is woken after `add` finds the chunk written.
    """

    def __init__(self) -> None:
        self._due: list[tuple[asyncio.Transport, bytes]] = []

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._write)
        self._due.append((transport, data))

    def _write(self) -> None:
        due = self._due
        self._due = []
        for transport, data in due:
            if not transport.is_closing():
                transport.write(data)


class Connection:
    """A request's direct access to its socket, to write chunks and to notice a client that left.

    Through ASGI, each would cost a task or a wake-up.
    """

    def __init__(
        self, cycle: RequestResponseCycle, tasks: set[asyncio.Task[Any]], writes: _Writes
    ) -> None:
        self._cycle = cycle
        self._writes = writes
        self._tasks = tasks

    @property
    def has_whole_body(self) -> bool:
        """Whether all of the request's body has arrived, so that reading it cannot wait."""
        return not self._cycle.more_body

    def hold_head(self) -> None:
        """Spares the client a wake-up, if a part of the body will follow the head at once."""
        cycle = self._cycle
        if cycle.scope["method"] != "HEAD":  # uvicorn writes no part of that one's body.
            cycle.transport = _HeadHolder(cycle)  # type: ignore[assignment]

    def write_at_once(self, part: bytes) -> bool:
        """Sends a part of the body, or returns False if that would have to wait."""
        cycle = self._cycle
        if cycle.flow.write_paused or not cycle.chunked_encoding:
            return False
        self._writes.add(cycle.transport, b"%x\r\n%s\r\n" % (len(part), part))
        return True

    async def cancel_if_lost(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs the work in this task, and cancels it if the client leaves."""
        task = asyncio.current_task()
        assert task
        if self._cycle.transport.is_closing():
            work.close()
            return
        # uvicorn stops reading after a large part of a body, and would not see the socket close.
        self._cycle.flow.resume_reading()
        self._tasks.add(task)
        try:
            await work
        except asyncio.CancelledError:
            if task in self._tasks:  # It was not the connection's end that cancelled it.
                raise
            task.uncancel()
            self._cycle.disconnected = True
        finally:
            self._tasks.discard(task)


class _Protocol(HttpToolsProtocol):
    """Gives each request its Connection, and adds the bounds and deadlines that uvicorn lacks."""

    def __init__(self, writes: _Writes, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._writes = writes
        # How many more bytes may come before the headers end, or a part of the body does.
        self._header_room_bytes = MAX_HEADER_BYTES
        # The tasks to cancel if the connection is lost.
        self._request_tasks: set[asyncio.Task[Any]] = set()
        self._head_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None
        # The write buffer's size at the last check, and for how many checks it has not shrunk.
        self._unread_bytes = 0
        self._unread_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()
        self._check_unread()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._head_timer, self._unread_timer)):
            timer.cancel()
        while self._request_tasks:
            self._request_tasks.pop().cancel()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not self._header_room_bytes:
                self.transport.write(_REFUSAL)
                self.transport.close()
                return
            part = data[: self._header_room_bytes]
            data = data[self._header_room_bytes :]
            self._header_room_bytes -= len(part)
            super().data_received(part)
            self._drop_extra_headers()
        if self.cycle and self.cycle.response_complete:
            self._expect_head()  # Any byte ends uvicorn's timer for an idle connection.

    def on_headers_complete(self) -> None:
        self._drop_extra_headers()
        self._header_room_bytes = MAX_HEADER_BYTES
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        super().on_headers_complete()
        connection = Connection(self.cycle, self._request_tasks, self._writes)
        self.scope[CONNECTION] = connection  # type: ignore[literal-required]

    def on_body(self, body: bytes) -> None:
        self._header_room_bytes = MAX_HEADER_BYTES
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.scope is not self.cycle.scope:  # Part of the next request's head came early.
            self._expect_head()

    def resume_writing(self) -> None:
        self._unread_checks = 0
        super().resume_writing()

    def _drop_extra_headers(self) -> None:
        """Keeps one over the limit, so that the application sees it and refuses the request."""
        if self.headers:
            del self.headers[limits.MAX_HEADERS + 1 :]

    def _expect_head(self) -> None:
        """Starts the deadline for a request's line and headers, unless it is running."""
        if not self._head_timer:
            self._head_timer = self.loop.call_later(limits.HEAD_DEADLINE_S, self.transport.close)

    def _check_unread(self) -> None:
        """Aborts a connection whose client reads nothing. A close would wait for it to read."""
        before = self._unread_bytes
        self._unread_bytes = self.transport.get_write_buffer_size()
        is_stalled = 0 < before <= self._unread_bytes
        self._unread_checks = self._unread_checks + 1 if is_stalled else 0
        if self._unread_checks >= _UNREAD_CHECKS:
            self.transport.abort()
        else:
            interval_s = limits.UNREAD_DEADLINE_S / (_UNREAD_CHECKS + 1)
            self._unread_timer = self.loop.call_later(interval_s, self._check_unread)


class UvicornServer(uvicorn.Server):
    """uvicorn with the protocol above, and with no signal handlers of its own. `stop` ends it."""

    def __init__(self, app: Callable[..., Awaitable[None]], public: Network, stop_s: int) -> None:
        config = uvicorn.Config(
            app,
            http=functools.partial(_Protocol, _Writes()),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level=logging.WARNING,
            timeout_keep_alive=limits.IDLE_DEADLINE_S,
            timeout_graceful_shutdown=stop_s,
            ssl_certfile=public.cert or None,
            ssl_keyfile=public.key or None,
            ssl_ca_certs=public.ca or None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if public.mutual else ssl.CERT_NONE,
            ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
        )
        super().__init__(config)
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    async def main_loop(self) -> None:
        """Renews the Date header each second. uvicorn's own would wake ten times as often."""
        await self.on_tick(0)
        while not await is_set_within(self._stopping, 1):
            await self.on_tick(0)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles signals, for both servers.
