"""One request on a relay stream, and the ways in which it can lose its worker."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.serving_api.openai_api import Headers, is_event_stream, paired
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_gateway.relay.losses import Attempt
from kvrelay_gateway.routing.load import RequestLoad

# The most that the gateway buffers for one response. The worker then waits for credit.
WINDOW_BYTES = 64 << 10


class WorkerLost(Exception):
    """The decode worker will not finish this response."""

    def __init__(self, cause: str, silent_s: float = 0) -> None:
        super().__init__(cause)
        # How long its engine had already shown no sign of life.
        self.silent_s = silent_s


class Evicted(WorkerLost):
    """The worker lives on, and dropped the response for lack of room, or of a reader."""


class Moved(WorkerLost):
    """The worker is leaving, and has stopped the request for another to go on with it."""


class Disconnected(WorkerLost):
    """The connection to the worker ended. Only a new one can show whether the worker lives."""


class Unreached(WorkerLost):
    """The worker never ran the request, so the request is not to blame."""


class Overloaded(Unreached):
    """The worker refused the request, because it holds all that it may."""


@dataclass(frozen=True)
class Response:
    """A worker's whole response, if it is no stream."""

    status: int
    headers: Headers
    body: bytes
    # It is a refusal for lack of room, so another worker may well take the request.
    try_another: bool


def _ignore(*_: object) -> None:
    """Stands in for a callback that is not set."""


def _has_no_equal(worker: Worker) -> bool:
    return False


class Exchange:
    """One HTTP request on a relay stream, and its response as it arrives from the worker."""

    def __init__(
        self,
        exchange_id: int,
        worker: Worker,
        send: Callable[[pb.Command], None],
        on_close: Callable[[int], None],
        load: RequestLoad,
    ) -> None:
        # As it was when it got the request, whose adapter may have been replaced since.
        self.worker = worker
        self.status = 0
        self.headers: Headers = []
        self.is_stream = False
        # What this worker adds to the journal. None once some of the body came without one.
        self.journal: bytearray | None = bytearray()
        self.stages: Sequence[pb.Stage] = ()
        # The status in the error event that ended a stream. 0: none did.
        self.error_status = 0
        self.on_usage: Callable[[pb.PromptUsage], None] = _ignore
        # For a move: this worker wants to hand the request on, or is ready to take it over.
        self.on_leaving: Callable[[], None] = _ignore
        self.on_ready: Callable[[], None] = _ignore
        # For a drain: whether a worker is ready that computes what the given one does.
        self.has_equal: Callable[[Worker], bool] = _has_no_equal
        self._has_successor = False
        self._id = exchange_id
        self._send = send
        self._on_close = on_close
        self._load = load
        self._try_another = False
        self._parts: list[bytes] = []
        self._write_at_once: Callable[[bytes], bool] | None = None
        self._ended = False
        self._error: WorkerLost | None = None
        # What its reader waits for. An asyncio.Event would cost several times as much.
        self._news: asyncio.Future[None] | None = None
        self._uncredited_bytes = 0
        self._lost_prefill_workers = 0
        # When it was sent, when its prefill ended, and when its first and latest chunk came.
        self._began_s = time.monotonic()
        self._prefilled_s = self._began_s
        self._first_chunk_s = 0.0
        self._last_chunk_s = 0.0

    @property
    def has_part(self) -> bool:
        """Whether `read` would return some of the body at once."""
        return bool(self._parts)

    @property
    def finished(self) -> bool:
        """Whether `read` has returned the whole body."""
        return self._ended and not self._parts

    @property
    def is_over(self) -> bool:
        """Whether the worker has sent all that it will."""
        return self._ended or self._error is not None

    def attempt(self) -> Attempt:
        """How far the request came here. Call it when the worker is lost."""
        return Attempt(
            ran_s=time.monotonic() - self._began_s,
            streamed_s=self._last_chunk_s - self._first_chunk_s,
            lost_prefill_workers=self._lost_prefill_workers,
            prefilled_s=self._prefilled_s - self._began_s,
        )

    async def started(self) -> None:
        """Waits for the status and headers. Raises WorkerLost."""
        while not self.status:
            await self._wait()

    async def read(self, write_at_once: Callable[[bytes], bool] | None = None) -> bytes:
        """Waits for more of the body that `write_at_once` does not take. Raises WorkerLost."""
        try:
            self._write_at_once = write_at_once
            while not self._parts and not self._ended:
                await self._wait()
        finally:
            self._write_at_once = None
        data = b"".join(self._parts)
        self._parts.clear()
        self._credit(len(data))
        return data

    async def read_response(self) -> Response:
        """Waits for the whole response. Raises WorkerLost."""
        parts = []
        while not self.finished:
            parts.append(await self.read())
        return Response(self.status, self.headers, b"".join(parts), self._try_another)

    def stop(self) -> None:
        """Tells a worker that is leaving to stop the request, so that another can go on with it."""
        self._send(pb.Command(exchange_id=self._id, stop=True))

    def go_on(self, rest_of_journal: bytes) -> None:
        """Tells a worker that stands by to go on, with the part of the journal that it lacks."""
        self._send(pb.Command(exchange_id=self._id, go_on=rest_of_journal))

    def tell_of_successor(self) -> None:
        """Tells a worker that drains whether another could go on with the request, at a change."""
        can_resume = self.journal is not None or not self.is_stream
        has_successor = can_resume and self.has_equal(self.worker)
        if has_successor != self._has_successor:
            self._has_successor = has_successor
            self._send(pb.Command(exchange_id=self._id, has_successor=has_successor))

    def close(self) -> None:
        """Cancels the request if the worker is still on it. Its sender must call this, once."""
        self._on_close(self._id)
        self._load.ended()
        # These would keep the request's body in memory.
        self.has_equal = _has_no_equal
        self.on_leaving = _ignore
        self.on_ready = _ignore
        if self._error:
            self._error.__traceback__ = None
        if not self._ended:
            self._send(pb.Command(exchange_id=self._id, cancel=True))

    def deliver(self, event: pb.Event) -> None:
        """Takes the worker's next event. It is not called from the request's task."""
        body = event.body
        if (journal := body.journal) and self.journal is not None:  # As with nearly every event.
            self.journal += journal
            self._last_chunk_s = time.monotonic()
            self._first_chunk_s = self._first_chunk_s or self._last_chunk_s
            data = body.data
            if self._write_at_once and not self._parts and self._write_at_once(data):
                self._credit(len(data))
            else:
                self._keep(body)
            return
        match event.WhichOneof("kind"):
            case "body":
                if not body.data.startswith(b":"):  # An SSE comment only keeps the connection open.
                    self.journal = None
                self._keep(body)
            case "head":
                self._take_head(event.head)
            case "end":
                self._ended = True
                self.stages = event.end.stages
                self._wake()
            case "usage":
                self.on_usage(event.usage)
            case "prefilled":
                self._take_prefilled(event.prefilled)
            case "gave_up":
                kind = Evicted if event.gave_up.is_evicted else WorkerLost
                self.fail(kind("it gave up on the response"))
            case "overloaded":
                self.fail(Overloaded("it is full"))
            case "leaving":
                self._extend_journal(event.leaving.journal)
                self.on_leaving()
            case "ready":
                self.on_ready()
            case "moved":
                self._extend_journal(event.moved.journal)
                self.fail(Moved("it left the request to another"))

    def fail(self, error: WorkerLost) -> None:
        """Ends the exchange. Its reader gets `error` after what has already arrived."""
        self._error = error
        self._wake()

    def _take_head(self, head: pb.Event.Head) -> None:
        self.status = head.status
        self.headers = paired(head.headers)
        self.is_stream = is_event_stream(self.headers)
        self._try_another = head.try_another
        self._wake()

    def _keep(self, body: pb.Event.Body) -> None:
        self._parts.append(body.data)
        self.error_status = self.error_status or body.error_status
        self._wake()

    def _take_prefilled(self, prefilled: pb.Event.Prefilled) -> None:
        self._load.prefilled(prefilled.worker_id)
        if prefilled.lost_workers > self._lost_prefill_workers:
            self._lost_prefill_workers = prefilled.lost_workers
            self._prefilled_s = time.monotonic()

    def _extend_journal(self, part: bytes) -> None:
        if self.journal is not None:
            self.journal += part

    def _credit(self, size_bytes: int) -> None:
        """Notes that bytes were passed on, and lets the worker send more each half window."""
        self._uncredited_bytes += size_bytes
        if self._uncredited_bytes >= WINDOW_BYTES // 2 and not self._ended:
            self._send(pb.Command(exchange_id=self._id, credit_bytes=self._uncredited_bytes))
            self._uncredited_bytes = 0

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._news = asyncio.Future()
        return self._news

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)
