"""The claimant's network calls: it claims a handoff, renews its pin, and releases that."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from kvrelay.discovery.membership import Membership
from kvrelay.discovery.replicas import REGISTRY_TIMEOUT_S
from kvrelay.fleet.reasons import Fallback, LocalPrefill
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.tasks import Tasks, is_set_within
from kvrelay.telemetry import logs
from kvrelay.v1.fleet_pb2 import Handoff, Worker
from kvrelay.v1.registry_pb2 import ClaimHandoffRequest
from kvrelay.v1.registry_pb2_grpc import RegistryServiceStub
from kvrelay_worker.handoff.claimant import Claimant, Pull, State
from kvrelay_worker.handoff.escorts import DELAY_S, Escorts
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.owner_calls import OwnerCalls

log = logging.getLogger(__name__)

# A claim can reach the registry before the owner's record does.
_CLAIM_DELAYS_S = (0, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128)
# Shorter, because a prompt that nobody has prefilled waits all of these out.
_SEARCH_DELAYS_S = (0, 0.01, 0.04)
# An offline program may end just after a pull. Its release has this long to leave.
_CLOSING_GRACE_S = 1.0


def _renewal_s(handoff: Handoff) -> float:
    return handoff.lease_ms / 1000 / 4


def _must_release(pull: Pull) -> bool:
    """Whether ending the pin falls to this engine. A void pull is made again, and needs it."""
    return not (pull.asked.record.is_held or pull.is_void)


class Lookup:
    """The claimant's PullListener, which follows on the network thread each pull that needs it.

    The claimant calls `started` and `ended` from any thread.
    """

    def __init__(
        self,
        worker: Worker,
        membership: Membership,
        network: Network,
        mode: Mode,
        mailbox: Mailbox,
        wake_engine: Callable[[], None],
    ) -> None:
        self._wake_engine = wake_engine
        self._network = network
        self._mailbox = mailbox
        self.claimant = Claimant(worker, self, mode.fails_unclaimed)
        self._worker = worker
        self._membership = membership
        self._escorts = Escorts(self._follow)
        self._claims = Tasks()
        self._owners = OwnerCalls(network)

    async def aclose(self) -> None:
        await self._escorts.aclose(_CLOSING_GRACE_S)
        await self._claims.cancel()
        await self._owners.aclose()

    def started(self, pull: Pull) -> None:
        self._escorts.begin(pull)
        if not pull.record or _renewal_s(pull.record) < 2 * DELAY_S:
            self._escorts.hurry(pull)

    def ended(self, pull: Pull) -> None:
        if _must_release(pull):
            self._escorts.hurry(pull)
        self._escorts.end(pull)
        self._mailbox.send(pull.outcome())

    async def _follow(self, pull: Pull, ended: asyncio.Event) -> None:
        """Claims a pull's handoff, renews its pin, and releases that unless it is held."""
        if pull.record:
            logs.REQUEST_ID.set(pull.record.origin.request_id)
            self._claims.spawn(self._show_claim(pull, ended))
        handoff = pull.record or await self._look_up(pull)
        if not handoff:
            return
        while not await is_set_within(ended, _renewal_s(handoff)):
            if await self._owners.renew(handoff) is grpc.StatusCode.NOT_FOUND:
                self.claimant.pin_lost(pull)
        if _must_release(pull):
            await self._owners.release(handoff, was_pulled=pull.state is State.PULLED)

    async def _show_claim(self, pull: Pull, ended: asyncio.Event) -> None:
        """Tells the registry who pulls. Nothing waits for this: the owner has the last word."""
        while self._membership.reachable and not ended.is_set():
            registry = self._membership.replicas.stub
            answer = await self._ask(registry, pull.asked.handoff_id, pull.digest, [0])
            if answer is not grpc.StatusCode.NOT_FOUND:
                return
            await is_set_within(ended, 2 * DELAY_S)

    async def _look_up(self, pull: Pull) -> Handoff | None:
        """Gets the record from the registry, for a request that came through a proxy."""
        claim = await self._claim(pull)
        if isinstance(claim, Handoff):
            self.claimant.claimed(pull, claim)
            self._wake_engine()
            return claim
        if isinstance(claim, Fallback):
            log.warning("could not claim a handoff: %s", claim)
        self.claimant.not_claimed(pull, claim)
        return None

    async def _claim(self, pull: Pull) -> Handoff | Fallback | LocalPrefill:
        if self._membership.reachable:
            return await self._claim_from(self._membership.replicas.stub, pull)
        # The kept channel is backing off, and would miss a registry that has only just started.
        async with rpc.channel(str(self._membership.replicas.address), self._network) as channel:
            return await self._claim_from(RegistryServiceStub(channel), pull)

    async def _claim_from(self, registry: Any, pull: Pull) -> Handoff | Fallback | LocalPrefill:
        """Claims the handoff by its id, or else by its digest. Returns it, or why there is none."""
        asked = pull.asked
        codes = grpc.StatusCode
        if not asked.handoff_id:
            found = await self._ask(registry, "", pull.digest, _SEARCH_DELAYS_S)
            if isinstance(found, Handoff):
                return found
            return LocalPrefill.NOT_PREFILLED if found is codes.NOT_FOUND else Fallback.CLAIM_FAILED
        named = await self._ask(registry, asked.handoff_id, pull.digest, _CLAIM_DELAYS_S)
        if isinstance(named, Handoff):
            return named
        is_wrong_id = named in (codes.PERMISSION_DENIED, codes.FAILED_PRECONDITION, codes.NOT_FOUND)
        if is_wrong_id and pull.state is State.CLAIMING:
            # A proxy sends the first prompt's handoff id with every prompt of a batch.
            found = await self._ask(registry, "", pull.digest, _SEARCH_DELAYS_S)
            if isinstance(found, Handoff):
                return found
        is_another_prompts = named is codes.PERMISSION_DENIED
        return Fallback.IDENTITY_MISMATCH if is_another_prompts else Fallback.CLAIM_FAILED

    async def _ask(
        self, registry: Any, handoff_id: str, digest: bytes, delays_s: Sequence[float]
    ) -> Handoff | grpc.StatusCode:
        """Tries ClaimHandoff after each delay. With no id, it takes any that has the digest."""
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
