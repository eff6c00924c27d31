"""A decode worker's network calls: it claims a handoff, and keeps it pinned until its pull ends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from kvrelay import logs, rpc
from kvrelay.discovery.membership import REGISTRY_TIMEOUT_S, Membership
from kvrelay.network import Network
from kvrelay.reasons import Fallback, LocalPrefill
from kvrelay.tasks import Tasks
from kvrelay.v1.fleet_pb2 import Handoff, Worker, WorkerStatus
from kvrelay.v1.owner_pb2 import ReleasePinRequest, RenewPinRequest
from kvrelay.v1.owner_pb2_grpc import OwnerServiceStub
from kvrelay.v1.registry_pb2 import ClaimHandoffRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_worker.handoff.claimant import Pull, Pulls, State

log = logging.getLogger(__name__)

# The owner publishes while its reply is on the way, so a claim can arrive first.
_CLAIM_DELAYS_S = (0, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)
# Shorter, because a prompt that nobody has prefilled waits all of these out.
_SEARCH_DELAYS_S = (0, 0.01, 0.04)
_OWNER_TIMEOUT_S = 5.0


class Claimant:
    """Lives on the agent's loop. `started` and `ended` are safe from any thread."""

    def __init__(
        self, worker: Worker, membership: Membership, network: Network, has_front_end: bool
    ) -> None:
        self._network = network
        self.pulls = Pulls(worker, self, has_front_end)
        self.on_ended: Callable[[Pull], None] = lambda pull: None
        self._worker = worker
        self._membership = membership
        self._loop = asyncio.get_running_loop()
        self._claims = Tasks()
        self._ended: dict[Pull, asyncio.Event] = {}

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            await self._claims.cancel()

    def status(self) -> WorkerStatus:
        return self.pulls.counters()

    def started(self, pull: Pull) -> None:
        ended = self._ended[pull] = asyncio.Event()
        self._loop.call_soon_threadsafe(lambda: self._claims.spawn(self._follow(pull, ended)))

    def ended(self, pull: Pull) -> None:
        self._loop.call_soon_threadsafe(self._ended.pop(pull).set)
        self._loop.call_soon_threadsafe(self.on_ended, pull)

    async def _follow(self, pull: Pull, ended: asyncio.Event) -> None:
        logs.REQUEST_ID.set((pull.handle.carried or Handoff()).origin.request_id)
        started_s = time.monotonic()
        claim = await self._claim(pull)
        pull.claim_ms = (time.monotonic() - started_s) * 1000
        if not isinstance(claim, Handoff):
            if isinstance(claim, Fallback):
                log.warning("could not claim a handoff: %s", claim)
            self.pulls.not_claimed(pull, claim)
            return
        self.pulls.claimed(pull, claim)
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), claim.lease_ms / 1000 / 4)
                break
            await _tell_owner(
                claim, self._network, RenewPinRequest(handoff_id=claim.id, secret=claim.secret)
            )
        if pull.state is not State.PULLED:
            await _tell_owner(
                claim, self._network, ReleasePinRequest(handoff_id=claim.id, secret=claim.secret)
            )

    async def _claim(self, pull: Pull) -> Handoff | Fallback | LocalPrefill:
        if self._membership.reachable:
            return await self._claim_from(self._membership.registry, pull)
        if pull.handle.carried:
            return pull.handle.carried
        # The kept channel is backing off, and would miss a registry that has only just started.
        async with rpc.channel(str(self._membership.replicas.address), self._network) as channel:
            return await self._claim_from(RegistryServiceStub(channel), pull)

    async def _claim_from(self, registry: Any, pull: Pull) -> Handoff | Fallback | LocalPrefill:
        handle, codes = pull.handle, grpc.StatusCode
        if not handle.handoff_id:
            found = await self._ask(registry, "", pull.digest, _SEARCH_DELAYS_S)
            if isinstance(found, Handoff):
                return found
            return LocalPrefill.NOT_PREFILLED if found is codes.NOT_FOUND else Fallback.CLAIM_FAILED
        named = await self._ask(registry, handle.handoff_id, pull.digest, _CLAIM_DELAYS_S)
        if isinstance(named, Handoff):
            return named
        refused = named in (codes.PERMISSION_DENIED, codes.FAILED_PRECONDITION)
        if handle.carried and not refused:
            # The owner's confirmation makes a pull sound, so it can do without the registry.
            return handle.carried
        if (
            not handle.carried
            and pull.state is State.CLAIMING
            and (refused or named is codes.NOT_FOUND)
        ):
            # A proxy sends the first prompt's handle with every prompt of a batch.
            found = await self._ask(registry, "", pull.digest, _SEARCH_DELAYS_S)
            if isinstance(found, Handoff):
                return found
        return (
            Fallback.IDENTITY_MISMATCH
            if named is codes.PERMISSION_DENIED
            else Fallback.CLAIM_FAILED
        )

    async def _ask(
        self, registry: Any, handoff_id: str, digest: bytes, delays_s: Sequence[float]
    ) -> Handoff | grpc.StatusCode:
        request = ClaimHandoffRequest(
            handoff_id=handoff_id, digest=digest, claimant_id=self._worker.id
        )
        for delay_s in delays_s:
            await asyncio.sleep(delay_s)
            try:
                response = await registry.ClaimHandoff(request, timeout=REGISTRY_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.NOT_FOUND:
                    return error.code()
            else:
                handoff: Handoff = response.handoff
                return handoff
        return grpc.StatusCode.NOT_FOUND


async def _tell_owner(
    handoff: Handoff, network: Network, request: RenewPinRequest | ReleasePinRequest
) -> None:
    """Both calls are rare, so no channel is kept. If one is lost, the lease has the last word."""
    async with rpc.channel(handoff.owner_endpoint, network) as channel:
        owner = OwnerServiceStub(channel)
        with contextlib.suppress(grpc.aio.AioRpcError):
            if isinstance(request, RenewPinRequest):
                await owner.RenewPin(request, timeout=_OWNER_TIMEOUT_S)
            else:
                await owner.ReleasePin(request, timeout=_OWNER_TIMEOUT_S)
