"""One request's response, from as many decode workers as it takes. Both APIs come through here."""

import asyncio
import logging
import random
import time
from http import HTTPStatus

from kvrelay import logs, openai_api
from kvrelay.tracing import Span
from kvrelay.v1.fleet_pb2 import Origin, Worker
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.history import Served
from kvrelay_gateway.relay.pool import Request, Router
from kvrelay_gateway.relay.stream import Exchange, Overloaded, Shortcut, Unreached, WorkerLost
from kvrelay_gateway.routing.body import read_model_and_prefix as describe
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.worker_view import WorkerView

log = logging.getLogger(__name__)

# With no output between. A request that kills its worker must not go on to kill them all.
_MAX_LOSSES = 3
_PAUSE_S = 0.2
_TRACEPARENT_BYTES = 55
# Reading a larger body would hold up every stream.
_INLINE_BODY_BYTES = 1 << 20


class Answer:
    """Close it in every case."""

    def __init__(self, router: Router, request: Request) -> None:
        self.request_id = f"{random.getrandbits(64):016x}"
        logs.REQUEST_ID.set(self.request_id)
        self.status = 0
        self.headers: openai_api.Headers = []
        self.is_stream = False
        self.finished = False
        # While `read` waits, parts may go this way instead.
        self.shortcut: Shortcut | None = None
        self._router = router
        self._request = request
        self._model: str | None = None
        self._prefix = Prefix()
        self._exchange: Exchange | None = None
        # A stream's latest part, or all of any other response.
        self._body = b""
        self._journal = b""
        self._author: Worker | None = None
        self._tried: list[WorkerView] = []
        self._losses = 0
        self._cause = ""
        self._began_s = self._sent_s = time.time()
        self._sent_to: list[str] = []
        parent = dict(request.headers).get(b"traceparent", b"")[:_TRACEPARENT_BYTES]
        self._span = Span("gateway", parent.decode("ascii", "ignore"))

    async def begin(self) -> None:
        """Waits for a stream to start, or for all of any other response. Raises ApiError."""
        try:
            await self._begin()
        except ApiError as error:
            self.status = error.status
            raise

    async def _begin(self) -> None:
        body = self._request.body
        is_small = len(body) < _INLINE_BODY_BYTES
        described = describe(body) if is_small else await asyncio.to_thread(describe, body)
        self._model, self._prefix = described
        while True:
            exchange = await self._next_exchange()
            self.status, self.headers = exchange.status, exchange.headers
            self.is_stream = openai_api.is_event_stream(exchange.headers)
            try:
                self._body = b"" if self.is_stream else await exchange.read_all()
                return
            except WorkerLost as lost:
                self._note(lost)

    async def read(self) -> bytes:
        """Returns all of the body that has come since the last call. Raises ApiError."""
        assert self._exchange
        while self.is_stream:
            try:
                self._body = await self._exchange.read(self.shortcut)
            except WorkerLost as lost:
                if self._body.endswith(openai_api.DONE):
                    self.finished = True
                    return b""
                await self._migrate(self._exchange, lost)
            else:
                break
        self.finished = self._exchange.finished
        return self._body

    async def read_all(self) -> bytes:
        parts = []
        while not self.finished:
            parts.append(await self.read())
        return b"".join(parts)

    def close(self) -> None:
        exchange, path = self._exchange, self._request.path
        if exchange:
            exchange.close()
        stages = exchange.stages if exchange else ()
        self._router.history.add(
            Served(
                self.request_id,
                path,
                int(self.status),
                self._began_s,
                time.time(),
                self._sent_to,
                stages,
                self._sent_s,
            )
        )
        self._span.end(
            None,
            self.status >= 500,
            request_id=self.request_id,
            route=path,
            status=int(self.status),
        )

    async def _migrate(self, exchange: Exchange, lost: WorkerLost) -> None:
        if exchange.journal:
            self._journal += exchange.journal
            self._losses = 0
        self._note(lost)
        if exchange.journal is None:
            raise self._given_up("its stream cannot move")
        try:
            successor = await self._next_exchange()
        except ApiError as error:
            raise self._given_up(f"no other took the stream over ({error})") from None
        if not openai_api.is_event_stream(successor.headers):
            raise self._given_up(f"the next one answered {successor.status}")

    async def _next_exchange(self) -> Exchange:
        """A new request fails at once if no worker takes it. One that lost its worker waits."""
        router, overloaded = self._router, False
        deadline = time.monotonic() + router.network.peer_timeout_s
        while not router.closed:
            if self._losses >= _MAX_LOSSES:
                message = f"The request lost {_MAX_LOSSES} decode workers in a row: {self._cause}."
                raise ApiError(HTTPStatus.BAD_GATEWAY, message)
            try:
                like = self._author if self._journal else None
                choice = router.fleet.choose(self._model, self._prefix, self._tried, like)
            except ApiError:
                if self._losses and time.monotonic() < deadline:
                    self._tried.clear()
                    await asyncio.sleep(_PAUSE_S)
                    continue
                if overloaded:
                    message = "Every decode worker holds all the requests that it may."
                    raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message) from None
                raise
            self._tried.append(choice.decode)
            self._sent_to.append(choice.decode.worker.id)
            self._sent_s = time.time()
            origin = Origin(request_id=self.request_id, traceparent=self._span.traceparent)
            try:
                self._exchange = await router.open(choice, self._request, self._journal, origin)
            except Unreached as refusal:
                overloaded |= isinstance(refusal, Overloaded)
            except WorkerLost as lost:
                self._note(lost)
                deadline = time.monotonic() + router.network.peer_timeout_s
            else:
                self._author = choice.decode.worker
                return self._exchange
        raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The gateway is shutting down.")

    def _note(self, lost: WorkerLost) -> None:
        log.warning("a request lost %s: %s", self._tried[-1].worker.id, lost)
        if self._exchange:
            self._exchange.close()
        self._losses += 1
        self._cause = str(lost)

    def _given_up(self, why: str) -> ApiError:
        self.status = HTTPStatus.BAD_GATEWAY
        message = f"The decode worker was lost mid-answer: {self._cause}, and {why}."
        return ApiError(HTTPStatus.BAD_GATEWAY, message)
