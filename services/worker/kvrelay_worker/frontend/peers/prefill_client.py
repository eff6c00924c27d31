"""What a worker asks of its peers: to compute a prompt, or for a loan."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks
from kvrelay.v1.worker_pb2 import PrefillPeer, PrefillResponse
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from kvrelay_worker.frontend.peers.peer_health import PeerError
from kvrelay_worker.frontend.peers.prefill_stream import OpenRequest, PrefillError, PrefillStream
from kvrelay_worker.frontend.request.timeline import Timeline

# Takes the early response that a request with `pulls_ahead` may get.
OnEarly = Callable[[PrefillResponse], None]

_IDLE_CHANNEL_S = 60.0


class Declined(Exception):
    """The prefill worker has no room until slow pulls end. See PrefillRequest.may_decline."""


class PullFailed(PeerError):
    """The engine did not get a handoff's KV, and has generated nothing. It is counted already."""


@dataclass(frozen=True)
class Prefilled:
    """A peer's answer. The blocks stay pinned until `release`, which takes whether they moved."""

    response: PrefillResponse
    release: Callable[[bool], None] = lambda was_pulled: None


@dataclass
class _Channel:
    channel: grpc.aio.Channel
    stream: PrefillStream | None = None
    users: int = 0
    used_at: float = 0


class PrefillClient:
    """Keeps a channel and a Prefills call to each peer that it has lately asked."""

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
        """Like `prefill`, but with its own timeout and no timeline."""
        if peer.incarnation not in self._channels:
            self._channels[peer.incarnation] = _Channel(rpc.channel(peer.endpoint, self._network))
        kept = self._channels[peer.incarnation]
        if kept.stream is None or kept.stream.has_ended:
            kept.stream = PrefillStream(peer.incarnation)
            self._tasks.spawn(kept.stream.run(WorkerServiceStub(kept.channel)))
        kept.users += 1
        try:
            with kept.stream.send(fields) as request:
                yield Prefilled(await _response(request, timeout_s, on_early), request.release)
        finally:
            kept.users -= 1
            kept.used_at = time.monotonic()

    async def _close_idle_channels(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_CHANNEL_S / 4)
            for incarnation, kept in list(self._channels.items()):
                if not kept.users and time.monotonic() - kept.used_at > _IDLE_CHANNEL_S:
                    await self._channels.pop(incarnation).channel.close()


async def _response(
    request: OpenRequest, timeout_s: float, on_early: OnEarly | None
) -> PrefillResponse:
    try:
        async with asyncio.timeout(timeout_s):
            response = await request.read()
            if on_early and response.is_early:
                on_early(response)
                response = await request.read()
    except TimeoutError:
        raise PrefillError(Fallback.PREFILL_TIMEOUT, f"no answer in {timeout_s:g} s") from None
    if response.is_declined:
        raise Declined
    return response
