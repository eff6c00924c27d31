"""uvicorn, as the gateway needs it."""

import contextlib
import logging
import ssl
from collections.abc import Iterator
from http import HTTPStatus

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay.limits import MAX_HEADER_BYTES
from kvrelay.network import Network
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.http_api import HttpApi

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


class _Protocol(HttpToolsProtocol):
    """httptools would gather headers without end, and trailers too."""

    _room_bytes = MAX_HEADER_BYTES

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

    def on_body(self, body: bytes) -> None:
        self._room_bytes = MAX_HEADER_BYTES
        super().on_body(body)


class HttpServer(uvicorn.Server):
    def __init__(self, app: HttpApi, public: Network, stop_timeout_s: int) -> None:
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
            timeout_graceful_shutdown=stop_timeout_s,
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
