"""Makes prompts wait for room under --max-pinned-fraction, before they are computed."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from kvrelay.scheduling.order import QueuedPrompt, serving_order
from kvrelay.scheduling.pace import goals_of, model_of
from kvrelay.tasks import is_set_within
from kvrelay.v1.fleet_pb2 import Pace

# The worker is stalled once its engine has had nothing to do for this much of the first-token goal.
_STALL_GOAL_SHARE = 0.25
_STALL_CHECK_S = 0.1


class PinBudget:
    """Admits prompts in the order in which the engine would compute them.

    None overtakes the first in that order, so short prompts cannot starve a long one.
    """

    def __init__(self, max_blocks: int, pace: Callable[[], Pace] = Pace) -> None:
        self._max_blocks = max_blocks
        self._pace = pace
        self._reserved = 0
        # Each with its blocks, and the event that is set once those are reserved.
        self._waiting: dict[QueuedPrompt, tuple[int, asyncio.Event]] = {}
        self._num_computing = 0
        # When a prompt was last admitted or computed.
        self._progress_s = 0.0
        self._loans: list[contextlib.ExitStack] = []

    async def reserve(
        self,
        prompt: QueuedPrompt,
        num_blocks: int,
        on_end: contextlib.ExitStack,
        may_decline: bool = False,
    ) -> bool:
        """Waits for room, and keeps it until `on_end` is closed. An oversized prompt goes alone.

        With `may_decline`, it returns False once only slow pulls keep the prompt waiting.
        """
        admitted = asyncio.Event()
        self._waiting[prompt] = num_blocks, admitted
        self._admit()
        with contextlib.ExitStack() as held:
            held.callback(self._release, prompt, num_blocks)
            while may_decline and not admitted.is_set():
                if self._is_stalled():
                    return False
                await is_set_within(admitted, _STALL_CHECK_S)
            await admitted.wait()
            on_end.enter_context(held.pop_all())
        return True

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Wraps the engine's work on an admitted prompt."""
        self._num_computing += 1
        try:
            yield
        finally:
            self._num_computing -= 1
            self._progress_s = time.monotonic()

    def lend(self, num_blocks: int, loan: contextlib.ExitStack) -> bool:
        """Reserves room for a loan if it is free now. Closes `loan` if a prompt then needs it."""
        if self._waiting or self._reserved + num_blocks > self._max_blocks:
            return False
        self._reserved += num_blocks
        self._loans.append(loan)
        loan.callback(self._end_loan, loan, num_blocks)
        return True

    def _admit(self) -> None:
        pace = self._pace()
        now_s = time.time()
        for prompt in serving_order(self._waiting, goals_of(pace), model_of(pace), now_s, now_s, 1):
            num_blocks, admitted = self._waiting[prompt]
            while self._loans and not self._fits(num_blocks):
                self._loans[-1].close()
            if not self._fits(num_blocks):
                return
            del self._waiting[prompt]
            self._reserved += num_blocks
            self._progress_s = time.monotonic()
            admitted.set()

    def _is_stalled(self) -> bool:
        idle_s = 0 if self._num_computing else time.monotonic() - self._progress_s
        return idle_s > max(_STALL_CHECK_S, _STALL_GOAL_SHARE * self._pace().ttft_goal_s)

    def _fits(self, num_blocks: int) -> bool:
        return not self._reserved or self._reserved + num_blocks <= self._max_blocks

    def _end_loan(self, loan: contextlib.ExitStack, num_blocks: int) -> None:
        """No prompt waits while there is a loan, so there is none to admit."""
        self._loans.remove(loan)
        self._reserved -= num_blocks

    def _release(self, prompt: QueuedPrompt, num_blocks: int) -> None:
        """Gives up the prompt's place in the queue, or else its blocks."""
        if not self._waiting.pop(prompt, None):
            self._reserved -= num_blocks
        self._admit()
