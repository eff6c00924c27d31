"""Pulling ahead: a decode worker pulls a long prompt's chunks while prefill computes the next.

1. At its first step, the prefill engine announces the handoff (`engine/pull_ahead.py`), and its
   front end sends that as an early response.
2. `PullAhead.begin`, here, gives the prompt to the decode engine, which allocates its blocks.
3. Each rank pulls the chunks as they are done, until they are pinned (`rank/pull_ahead.py`).
4. The final response comes, and `PullAhead.finish` waits for the last chunk.

If prefill preempts the prompt, what was pulled is void, and the pull is made again from the pin.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from kvrelay.v1.control_pb2 import PullOutcome
from kvrelay.v1.worker_pb2 import PrefillResponse
from kvrelay_worker.frontend.connector_client import ConnectorClient, was_pulled
from kvrelay_worker.frontend.peers.prefill_client import Prefilled

_Ended = asyncio.Future[PullOutcome]


@dataclass(frozen=True)
class _Begun:
    """A pull that began at an early response."""

    early: PrefillResponse
    task: asyncio.Task[PullOutcome]
    # Gets the outcome's future once the connector sends it, before the engine's first output.
    ended: asyncio.Future[_Ended]


class PullAhead:
    """The pull that one PrefillRequest may start early. Close it when the request ends."""

    def __init__(
        self,
        connector: ConnectorClient,
        submit: Callable[[PrefillResponse], Coroutine[Any, Any, None]],
        abort: Callable[[], Awaitable[None]],
    ) -> None:
        """`submit` gives the engine the prompt with a response's handoff. `abort` undoes that."""
        self._connector = connector
        self._submit = submit
        self._abort = abort
        self._begun: _Begun | None = None

    @property
    def has_begun(self) -> bool:
        return self._begun is not None

    def begin(self, early: PrefillResponse) -> None:
        """Starts the pull in the background, from the early response's handoff."""
        ended: asyncio.Future[_Ended] = asyncio.Future()
        # The pull may end before the final response has been read, so it must release nothing.
        pull = self._connector.pull(Prefilled(early), self._submit(early), ended.set_result)
        self._begun = _Begun(early, asyncio.create_task(pull), ended)

    async def finish(
        self, prefilled: Prefilled, on_outcome: Callable[[_Ended], None]
    ) -> PullOutcome | None:
        """Waits for the pull, given the final response, as `ConnectorClient.pull` does.

        Returns None if no pull began, or if it is void and was dropped.
        """

        def pass_on(reported: asyncio.Future[_Ended]) -> None:
            ended = reported.result()
            if not ended.cancelled() and not ended.result().is_void:
                prefilled.release(was_pulled(ended))
                on_outcome(ended)

        if self._begun and _is_as_announced(prefilled.response, self._begun.early):
            self._begun.ended.add_done_callback(pass_on)
            outcome = await self._begun.task
            if not outcome.is_void:
                self._begun = None
                return outcome
        await self.aclose()
        return None

    async def aclose(self) -> None:
        """Drops a pull that has begun, unless `finish` has returned its outcome."""
        if begun := self._begun:
            self._begun = None
            begun.task.cancel()
            await asyncio.gather(begun.task, return_exceptions=True)
            await self._abort()


def _is_as_announced(final: PrefillResponse, early: PrefillResponse) -> bool:
    has_token = final.HasField("first_token")
    return final.handoff.id == early.handoff.id and has_token == early.will_send_token
