"""Serves HTTP with uvicorn. Only this file uses uvicorn's internals; pyproject.toml bounds them."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kvrelay.limits import MAX_HEADER_BYTES
from kvrelay.network import Network
from kvrelay_gateway.errors import ApiError

# The key of a request's Connection in its ASGI scope.
CONNECTION = "kvrelay.connection"
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_S = 650
_TOO_LARGE = ApiError(
    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
    f"The request's headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB.",
).body()
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_TOO_LARGE), _TOO_LARGE)
)


class Connection:
    """Two things that a request needs of its socket, and that ASGI gives only at a task's cost."""

    def __init__(self, cycle: RequestResponseCycle, tasks: set[asyncio.Task[Any]]) -> None:
        self._cycle = cycle
        self._tasks = tasks

    def write_at_once(self, part: bytes) -> bool:
        """Sends a part of the body, or returns False if that would have to wait."""
        cycle = self._cycle
        if cycle.flow.write_paused or not cycle.chunked_encoding or cycle.transport.is_closing():
            return False
        cycle.transport.write(b"%x\r\n%s\r\n" % (len(part), part))
        return True

    async def cancel_if_lost(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs the work in this task, and cancels it if the client leaves."""
        task = asyncio.current_task()
        assert task
        if self._cycle.transport.is_closing():
            work.close()
            return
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
    """Gives each request its Connection, and bounds headers, which httptools does not."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._room_bytes = MAX_HEADER_BYTES
        self._watchers: set[asyncio.Task[Any]] = set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        while self._watchers:
            self._watchers.pop().cancel()

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not self._room_bytes:
                self.transport.write(_REFUSAL)
                self.transport.close()
                return
            part, data = data[: self._room_bytes], data[self._room_bytes :]
            self._room_bytes -= len(part)
            super().data_received(part)

    def on_headers_complete(self) -> None:
        self._room_bytes = MAX_HEADER_BYTES
        super().on_headers_complete()
        self.scope[CONNECTION] = Connection(self.cycle, self._watchers)  # type: ignore[literal-required]

    def on_body(self, body: bytes) -> None:
        self._room_bytes = MAX_HEADER_BYTES
        super().on_body(body)


class UvicornServer(uvicorn.Server):
    """uvicorn with the protocol above, and without signal handlers of its own."""

    def __init__(self, app: Callable[..., Awaitable[None]], public: Network, stop_s: int) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level=logging.WARNING,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=stop_s,
            ssl_certfile=public.cert or None,
            ssl_keyfile=public.key or None,
            ssl_ca_certs=public.ca or None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if public.mutual else ssl.CERT_NONE,
            ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles signals, for both servers.
