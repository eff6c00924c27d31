"""A pull that a decode worker began at a prefill worker's early response."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from kvrelay.v1.control_pb2 import PullOutcome
from kvrelay.v1.worker_pb2 import PrefillResponse
from kvrelay_worker.frontend.connector_client import ConnectorClient
from kvrelay_worker.frontend.peers.prefill_client import Prefilled

_Ended = asyncio.Future[PullOutcome]


class PullAhead:
    def __init__(
        self, connector: ConnectorClient, early: PrefillResponse, submit: Coroutine[Any, Any, None]
    ) -> None:
        """Starts `submit`, which gives the engine the early response's handoff."""
        self._early = early
        self._ended: asyncio.Future[_Ended] = asyncio.Future()
        # The pull may end before the usual response has been read, so it must not end the call.
        held = Prefilled(early, release=lambda: None)
        self._task = asyncio.create_task(connector.pull(held, submit, self._ended.set_result))

    async def finish(
        self, prefilled: Prefilled, on_outcome: Callable[[_Ended], None]
    ) -> PullOutcome | None:
        """Like ConnectorClient.pull, given the usual response. None if the pull is void."""
        early, final = self._early, prefilled.response
        is_as_announced = final.HasField("first_token") == early.will_send_token
        if not (is_as_announced and final.handoff.id == early.handoff.id):
            return None

        def pass_on(_: object) -> None:
            if not (ended := self._ended.result()).cancelled() and not ended.result().is_void:
                prefilled.release()
                on_outcome(ended)

        self._ended.add_done_callback(pass_on)
        outcome = await self._task
        return None if outcome.is_void else outcome

    async def cancel(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
