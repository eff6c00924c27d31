"""All that differs between an engine under `kvrelay worker` and one in a stock vLLM."""

from collections.abc import Callable, Collection
from contextlib import AsyncExitStack
from typing import Any, Protocol

from kvrelay.discovery.membership import Membership
from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import Handoff, Member
from kvrelay_worker.handoff.claimant import Pull
from kvrelay_worker.handoff.owner import Owner
from kvrelay_worker.transfer_params import PinRequest, PullRequest, Replay, TransferParams

# Gives the engine's description and its status now.
Describe = Callable[[], Member]


class Mode(Protocol):
    """Implemented by WorkerMode and StandaloneMode."""

    # Whether a claimant that has no handoff id may find this engine's handoffs by their digest.
    findable_by_digest: bool
    # Whether a request whose claim fails ends with an error, and is not simply computed.
    fails_unclaimed: bool

    def read_request(self, params: Any, may_be_prefill: bool) -> PinRequest | PullRequest | None:
        """What a request asks for. `may_be_prefill` is a hint for one that has no parameters."""

    def read_replay(self, params: Any) -> Replay | None:
        """The tokens of a migrated stream, if the request is one."""

    def read_stop(self, params: Any) -> PinRequest | None:
        """The pin that a request gets if it is stopped to move, or None if it cannot be."""

    def wanted_stops(self) -> Collection[str]:
        """The handoff ids of the requests to stop now."""

    def announce(self, handoff: Handoff) -> None:
        """Takes the record of a loan, or of a prompt to pull ahead, on the scheduler's thread."""

    def reply(self, handoff: Handoff) -> TransferParams:
        """The `kv_transfer_params` in the output of a request whose blocks were pinned."""

    def step_began(self) -> None:
        """Called on the scheduler's thread, as a sign that the engine has not hung."""

    def pull_ended(self, pull: Pull) -> None:
        """Called on the network thread."""

    def setup_failed(self, error: SetupError) -> None:
        """Called in the process that is about to raise the error."""

    async def start(
        self, stack: AsyncExitStack, membership: Membership, owner: Owner, describe: Describe
    ) -> None:
        """Opens whatever must listen before the engine counts as started."""

    async def run(self) -> None:
        """Keeps the engine in the fleet until it is cancelled. If this raises, the engine stops."""
