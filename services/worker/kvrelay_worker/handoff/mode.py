"""All that differs between an engine under `kvrelay worker` and one in a stock vLLM."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Protocol

from kvrelay.discovery.membership import Membership
from kvrelay.v1.control_pb2 import KvRequest
from kvrelay.v1.fleet_pb2 import Handoff, Member
from kvrelay_worker.handoff.owner import Owner
from kvrelay_worker.transfer_params import TransferParams

# Gives the engine's description and its status now.
Describe = Callable[[], Member]


class Mode(Protocol):
    """How requests ask for handoffs, and who lists the engine: WorkerMode or StandaloneMode."""

    # Whether claimants get this engine's handoffs from the registry, by their id or their digest.
    is_looked_up: bool
    # Whether a request whose claim fails ends with an error, and is not simply computed.
    fails_unclaimed: bool

    def read_request(self, params: Any, may_be_prefill: bool) -> KvRequest:
        """What a request asks for. `may_be_prefill` is a hint for one that has no parameters."""

    def reply(self, handoff: Handoff) -> TransferParams:
        """The `kv_transfer_params` in the output of a request whose blocks were pinned."""

    async def start(
        self, stack: AsyncExitStack, membership: Membership, owner: Owner, describe: Describe
    ) -> None:
        """Opens whatever must listen before the engine counts as started."""

    async def run(self) -> None:
        """Keeps the engine in the fleet until it is cancelled. If this raises, the engine stops."""
