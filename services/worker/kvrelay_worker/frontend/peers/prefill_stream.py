"""The one pipe that carries all of a worker's requests to a peer. See worker.proto."""

import asyncio
import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import grpc

from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.net.outbox import MAX_BATCH_BYTES, Outbox
from kvrelay.net.pipe import NoPipe, dial
from kvrelay.serving_api.limits import MAX_MESSAGE_BYTES
from kvrelay.tasks import until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_worker.frontend.peers.peer_health import PeerError

# A larger request might overfill its message, which would end the call for all that are on it.
_MAX_REQUEST_BYTES = MAX_MESSAGE_BYTES - 2 * MAX_BATCH_BYTES
_LOSSES = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED
_REFUSALS: dict[int, Fallback] = {
    HTTPStatus.TOO_MANY_REQUESTS: Fallback.PREFILL_OVERLOADED,
    HTTPStatus.BAD_GATEWAY: Fallback.PREFILL_UNREACHABLE,
    HTTPStatus.SERVICE_UNAVAILABLE: Fallback.PREFILL_OVERLOADED,
}


class PrefillError(PeerError):
    """The prefill worker gave no handoff."""

    def __init__(self, reason: Fallback, details: str | None, was_taken: bool = False) -> None:
        super().__init__(reason, details)
        # The worker was lost while it had the prompt, which may be what killed it.
        self.is_loss = was_taken and reason is Fallback.PREFILL_UNREACHABLE


@dataclass
class OpenRequest:
    """A request on the call, until `release`. That takes whether its handoff was pulled."""

    release: Callable[[bool], None]
    was_taken: bool = False
    answers: asyncio.Queue[pb.PrefillResponse | PrefillError] = field(default_factory=asyncio.Queue)

    async def read(self) -> pb.PrefillResponse:
        """Waits for the peer's next response. Raises PrefillError."""
        answer = await self.answers.get()
        if isinstance(answer, PrefillError):
            raise answer
        return answer

    def fail(self, reason: Fallback, cause: str) -> None:
        self.answers.put_nowait(PrefillError(reason, cause, self.was_taken))


class PrefillStream:
    """A Prefills call to one peer, which the next request makes again if it has ended."""

    def __init__(self, peer: pb.PrefillPeer, network: Network) -> None:
        # A copy, since the original would keep the whole message of its request in memory.
        self._peer = copy.deepcopy(peer)
        self._network = network
        self._ids = itertools.count(1)
        self._open: dict[int, OpenRequest] = {}
        self._outbox: Outbox[pb.PrefillCommand] = Outbox(pb.PrefillCommand.ByteSize)
        self._is_wanted = asyncio.Event()
        self._released_at_s = time.monotonic()

    @contextlib.contextmanager
    def send(self, fields: dict[str, Any]) -> Iterator[OpenRequest]:
        """Sends a PrefillRequest, and releases it at the block's end. Raises PrefillError."""
        command = _start(next(self._ids), fields)
        number = command.id
        self._open[number] = OpenRequest(lambda was_pulled: self._release(number, was_pulled))
        self._outbox.put(command)
        self._is_wanted.set()
        try:
            yield self._open[number]
        finally:
            self._release(number, was_pulled=False)

    def idle_s(self) -> float:
        """How long it has had no request."""
        return 0 if self._open else time.monotonic() - self._released_at_s

    async def run(self) -> None:
        """Makes the calls. They share a channel, so they fail at once while the peer is down."""
        async with rpc.channel(self._peer.endpoint, self._network) as channel:
            while True:
                await self._is_wanted.wait()
                await self._call(WorkerServiceStub(channel))

    async def _call(self, stub: Any) -> None:
        """When it ends, every request that still waits for a response fails."""
        reason = Fallback.PREFILL_UNREACHABLE
        cause = "its connection ended"
        call = stub.Prefills(pb.PrefillsRequest(incarnation=self._peer.incarnation))
        try:
            async with dial(call, self._peer.endpoint, self._network, pb.PrefillEvents) as pipe:
                writing = self._outbox.pour(pipe, lambda batch: pb.PrefillCommands(commands=batch))
                await until_first(writing, pipe.read(self._take_all))
        except NoPipe as error:
            cause = str(error)
            if error.refusal and error.refusal not in _LOSSES:
                reason = Fallback.PREFILL_FAILED
        finally:
            for request in self._open.values():
                request.fail(reason, cause)
            self._open.clear()
            self._outbox.clear()
            self._is_wanted.clear()

    def _release(self, number: int, was_pulled: bool) -> None:
        self._released_at_s = time.monotonic()
        if not self._open.pop(number, None):
            return
        if was_pulled:
            self._outbox.put(pb.PrefillCommand(id=number, pulled=True))
        else:
            self._outbox.put(pb.PrefillCommand(id=number, cancel=True))

    def _take_all(self, message: pb.PrefillEvents) -> None:
        for event in message.events:
            self._take(event)

    def _take(self, event: pb.PrefillEvent) -> None:
        if not (request := self._open.get(event.id)):
            return
        if event.taken:
            request.was_taken = True
            return
        if event.HasField("response"):
            request.answers.put_nowait(event.response)
        else:
            request.fail(_reason_for(event.refusal.http_status), event.refusal.cause)
        if not event.response.HasField("handoff"):  # The peer holds nothing for it.
            del self._open[event.id]


def _start(number: int, fields: dict[str, Any]) -> pb.PrefillCommand:
    try:
        command = pb.PrefillCommand(id=number, start=pb.PrefillRequest(**fields))
    except (TypeError, ValueError) as error:
        # A value that no field can hold. The local engine says best what is wrong with it.
        raise PrefillError(Fallback.PREFILL_REFUSED, str(error)) from None
    if command.ByteSize() > _MAX_REQUEST_BYTES:
        raise PrefillError(Fallback.PREFILL_REFUSED, "the prompt is too large to be sent")
    return command


def _reason_for(http_status: int) -> Fallback:
    is_prompts_fault = http_status < HTTPStatus.INTERNAL_SERVER_ERROR
    otherwise = Fallback.PREFILL_REFUSED if is_prompts_fault else Fallback.PREFILL_FAILED
    return _REFUSALS.get(http_status, otherwise)
