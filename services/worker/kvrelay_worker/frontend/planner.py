"""Decides where a prompt is computed: on a prefill worker, or on this decode worker."""

from dataclasses import dataclass

from kvrelay.fleet.reasons import Fallback, LocalPrefill
from kvrelay.scheduling import placement
from kvrelay.v1.worker_pb2 import PrefillPeer
from kvrelay_worker.frontend.peers.peer_health import PeerHealth
from kvrelay_worker.frontend.prompt import Prompt
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.local_prefill import Policy, local_reason


@dataclass(frozen=True)
class HandOff:
    """Ask these prefill workers in turn. There is at least one."""

    peers: list[PrefillPeer]


@dataclass(frozen=True)
class ComputeHere:
    """Have this decode worker's engine compute the prompt."""

    # A LocalPrefill is this worker's choice. A Fallback is why a wanted handoff cannot be had.
    reason: LocalPrefill | Fallback


PromptPlan = HandOff | ComputeHere


class Planner:
    """Makes each prompt's plan, from the policy, the prompt and the peers' health."""

    def __init__(self, policy: Policy, peers: PeerHealth) -> None:
        self._policy = policy
        self._peers = peers

    async def plan(self, prompt: Prompt, request: RelayedRequest) -> PromptPlan:
        if reason := self.local_reason(prompt, request):
            return ComputeHere(reason)
        if not await prompt.is_valid():
            # The engine will give the client its error.
            return ComputeHere(Fallback.PREFILL_REFUSED)
        if not request.start.prefill_peers:
            return ComputeHere(request.no_peer_reason)
        peers = sorted(request.start.prefill_peers, key=self._peers.avoids)
        if self._policy.recomputes:  # If not, a peer that keeps failing is still the last hope.
            peers = [peer for peer in peers if not self._peers.avoids(peer)]
        return HandOff(peers) if peers else ComputeHere(Fallback.PREFILL_AVOIDED)

    def local_reason(self, prompt: Prompt, request: RelayedRequest) -> LocalPrefill | None:
        """Why a handoff of the prompt would not pay, or could not work."""
        peers = request.start.prefill_peers
        given = 0 if request.always_hand_off else self._policy.min_remote_tokens
        minimum = placement.min_remote_tokens(given, peers[0].quick_prompt_tokens if peers else 0)
        if reason := local_reason(prompt.facts(), minimum):
            return reason
        if request.always_hand_off or self._policy.needs_prefill_worker:
            return None
        if request.start.prefill_saturated:
            return LocalPrefill.PREFILL_SATURATED
        has_none = not peers and request.no_peer_reason is Fallback.NO_PREFILL_WORKER
        return LocalPrefill.IN_PLACE if has_none else None
