"""What a front end needs from the engine behind it."""

import asyncio
from contextlib import ExitStack
from typing import Protocol

from kvrelay.net.network import Network
from kvrelay.v1.fleet_pb2 import AdapterChange, Member, Worker
from kvrelay.v1.worker_pb2 import PrefillRequest, PrefillResponse
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus

# Where a backend puts a PrefillRequest's early response, if it has one.
Early = asyncio.Future[PrefillResponse]
_MAX_CAUSE = 500


class EngineRefusal(Exception):
    """The engine did not do what a peer asked. The HTTP status says whose fault that is."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status
        # For the peer. It may travel in a header, which has a limit and must be valid UTF-8.
        self.cause = message[:_MAX_CAUSE].encode(errors="replace").decode()


class Backend(Protocol):
    """One engine: a worker's own (EngineBackend), or an attached server's (ServerBackend)."""

    status: FrontEndStatus
    # Whether it sees a stream's tokens, which it must to go on with one that another began.
    sees_tokens: bool
    # Its `tokens` are the API keys that vLLM wants.
    keys: Network

    async def answer(self, request: RelayedRequest) -> None:
        """Does a decode worker's job: writes the whole response to a client's request."""

    async def prefill(
        self, request: PrefillRequest, on_end: ExitStack, early: Early
    ) -> PrefillResponse:
        """Computes or lends a prompt. Closing `on_end` ends the pin. Raises EngineRefusal."""

    def pulled(self, handoff_id: str) -> None:
        """Notes that the caller has all of a handoff's KV, just before `on_end` is closed."""

    async def stay_in_fleet(self, worker: Worker) -> None:
        """Adds what it knows to `worker`, and keeps that listed. Raises SetupError if it cannot."""

    def member(self) -> Member:
        """The worker as the fleet sees it. Its id is empty until its engine has described it."""

    def has_joined(self) -> bool:
        """Whether the registry has admitted it."""

    async def change_adapter(self, name: str, change: AdapterChange) -> None:
        """Loads or unloads an adapter as another worker has. Raises EngineRefusal."""

    def is_dead(self) -> bool: ...

    def silent_s(self) -> float:
        """How long the engine has not answered. Even a busy one answers, from its own thread."""
