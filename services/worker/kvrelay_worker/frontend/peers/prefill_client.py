"""What a worker asks of its peers: to compute a prompt, or for a loan."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.fleet.reasons import Fallback
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks, until_first
from kvrelay.v1.worker_pb2 import PrefillPeer, PrefillResponse
from kvrelay_worker.frontend.peers.peer_health import PeerError
from kvrelay_worker.frontend.peers.prefill_stream import OpenRequest, PrefillError, PrefillStream
from kvrelay_worker.frontend.request.timeline import Timeline

# Takes the early response that a request with `pulls_ahead` may get.
OnEarly = Callable[[PrefillResponse], None]

_MAX_IDLE_S = 60.0


class Declined(Exception):
    """The prefill worker has no room until slow pulls end. See PrefillRequest.may_decline."""


class PullFailed(PeerError):
    """The engine did not get a handoff's KV, and has generated nothing. It is counted already."""


@dataclass(frozen=True)
class Prefilled:
    """A peer's answer. The blocks stay pinned until `release`, which takes whether they moved."""

    response: PrefillResponse
    release: Callable[[bool], None] = lambda was_pulled: None


class PrefillClient:
    """Keeps a Prefills call to each peer that it has lately asked."""

    def __init__(self, timeout_s: float, network: Network) -> None:
        self._network = network
        self._timeout_s = timeout_s
        # By the peer's incarnation.
        self._streams: dict[str, PrefillStream] = {}
        self._tasks = Tasks()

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
        with self._stream_to(peer).send(fields) as request:
            yield Prefilled(await _response(request, timeout_s, on_early), request.release)

    def _stream_to(self, peer: PrefillPeer) -> PrefillStream:
        if peer.incarnation not in self._streams:
            self._streams[peer.incarnation] = PrefillStream(peer, self._network)
            self._tasks.spawn(self._keep_while_used(peer.incarnation))
        return self._streams[peer.incarnation]

    async def _keep_while_used(self, incarnation: str) -> None:
        stream = self._streams[incarnation]

        async def until_idle() -> None:
            try:
                while stream.idle_s() < _MAX_IDLE_S:
                    await asyncio.sleep(_MAX_IDLE_S / 4)
            finally:
                del self._streams[incarnation]  # At once, or a request might still be put on it.

        await until_first(stream.run(), until_idle())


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
