"""A worker's Prefill calls to its peers: for a prompt to be computed, or for a loan."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks
from kvrelay.v1.worker_pb2 import PrefillPeer, PrefillRequest, PrefillResponse
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_worker.frontend.peers.peer_health import PeerError
from kvrelay_worker.frontend.request.timeline import Timeline

# A prefill worker sends this metadata on taking a prompt. If it was lost before, the prompt is not
# what killed it. A refusal repeats it, since gRPC may drop the headers of a quickly failed call.
TAKEN = ("kvrelay-taken", "1")

# Takes the early response that a request with `pulls_ahead` may get.
OnEarly = Callable[[PrefillResponse], None]

_IDLE_CHANNEL_S = 60.0
_FAILURES = {
    grpc.StatusCode.UNAVAILABLE: Fallback.PREFILL_UNREACHABLE,
    grpc.StatusCode.CANCELLED: Fallback.PREFILL_UNREACHABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Fallback.PREFILL_OVERLOADED,
    grpc.StatusCode.INVALID_ARGUMENT: Fallback.PREFILL_REFUSED,
}


class PrefillError(PeerError):
    """The prefill worker gave no handoff."""

    def __init__(self, reason: Fallback, details: str | None, was_taken: bool = False) -> None:
        super().__init__(reason, details)
        # The worker was lost while it had the prompt, which may be what killed it.
        self.is_loss = was_taken and reason is Fallback.PREFILL_UNREACHABLE


class Declined(Exception):
    """The prefill worker has no room until slow pulls end. See PrefillRequest.may_decline."""


class PullFailed(PeerError):
    """The engine did not get a handoff's KV, and has generated nothing. It is counted already."""


@dataclass(frozen=True)
class Prefilled:
    """A peer's answer. It keeps the blocks pinned until `release` ends the call."""

    response: PrefillResponse
    release: Callable[[], object]


@dataclass
class _Channel:
    channel: grpc.aio.Channel
    users: int = 0
    used_at: float = 0

    @functools.cached_property
    def stub(self) -> Any:
        return WorkerServiceStub(self.channel)


def _request(peer: PrefillPeer, fields: dict[str, Any]) -> PrefillRequest:
    try:
        return PrefillRequest(incarnation=peer.incarnation, **fields)
    except (TypeError, ValueError) as error:
        # A value that no field can hold. The local engine says best what is wrong with it.
        raise PrefillError(Fallback.PREFILL_REFUSED, str(error)) from None


class PrefillClient:
    """Makes Prefill calls, over one gRPC channel for each peer."""

    def __init__(self, timeout_s: float, network: Network) -> None:
        self._network = network
        self._timeout_s = timeout_s
        self._channels: dict[str, _Channel] = {}
        self._tasks = Tasks()
        self._tasks.spawn(self._close_idle_channels())

    async def aclose(self) -> None:
        await self._tasks.cancel()

    @contextlib.asynccontextmanager
    async def prefill(
        self,
        peer: PrefillPeer,
        fields: dict[str, Any],
        timeline: Timeline,
        on_early: OnEarly | None = None,
    ) -> AsyncIterator[Prefilled]:
        """Has a peer compute a prompt, as a stage of the timeline. Raises PrefillError.

        `fields` are those of a PrefillRequest. Leaving the block releases the handoff.
        """
        started_s = time.time()
        fields = fields | {"origin": timeline.origin}
        async with contextlib.AsyncExitStack() as stack:
            try:
                prefilled = await stack.enter_async_context(
                    self.call(peer, fields, self._timeout_s, on_early)
                )
            except PrefillError as error:
                timeline.add("prefill", started_s, None, error.reason, True, peer.id)
                raise
            timeline.add_prefill(started_s, prefilled.response.compute_s, peer.id)
            yield prefilled

    @contextlib.asynccontextmanager
    async def call(
        self,
        peer: PrefillPeer,
        fields: dict[str, Any],
        timeout_s: float,
        on_early: OnEarly | None = None,
    ) -> AsyncIterator[Prefilled]:
        """Makes the call itself: like `prefill`, but with its own timeout and no timeline."""
        request = _request(peer, fields)
        if peer.incarnation not in self._channels:
            self._channels[peer.incarnation] = _Channel(rpc.channel(peer.endpoint, self._network))
        kept = self._channels[peer.incarnation]
        call = kept.stub.Prefill(request)
        kept.users += 1
        try:
            yield Prefilled(await self._response(call, timeout_s, on_early), call.cancel)
        finally:
            call.cancel()
            kept.users -= 1
            kept.used_at = time.monotonic()

    async def _close_idle_channels(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_CHANNEL_S / 4)
            for incarnation, kept in list(self._channels.items()):
                if not kept.users and time.monotonic() - kept.used_at > _IDLE_CHANNEL_S:
                    await self._channels.pop(incarnation).channel.close()

    async def _response(
        self,
        call: "grpc.aio.UnaryStreamCall[PrefillRequest, PrefillResponse]",
        timeout_s: float,
        on_early: OnEarly | None,
    ) -> PrefillResponse:
        try:
            async with asyncio.timeout(timeout_s):
                response = await call.read()
                if on_early and isinstance(response, PrefillResponse) and response.is_early:
                    on_early(response)
                    response = await call.read()
        except TimeoutError:
            details = f"no answer in {timeout_s:g} s"
            raise PrefillError(Fallback.PREFILL_TIMEOUT, details) from None
        except grpc.aio.AioRpcError as error:
            reason = _FAILURES.get(error.code(), Fallback.PREFILL_FAILED)
            was_taken = TAKEN in (*(error.initial_metadata() or ()), *error.trailing_metadata())
            raise PrefillError(reason, rpc.cause_of(error), was_taken) from None
        if not isinstance(response, PrefillResponse):
            raise PrefillError(Fallback.PREFILL_FAILED, "the call ended without a handoff")
        if response.is_declined:
            raise Declined
        return response
