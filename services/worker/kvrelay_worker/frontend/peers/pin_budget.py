"""Makes prompts wait their turn for room under --max-pinned-fraction, before they are computed."""

import asyncio
import contextlib


class PinBudget:
    """The blocks that may be pinned at once, shared among prompts and loans.

    Prompts are served in order of arrival, so that short ones cannot starve a long one.
    """

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._reserved = 0
        self._head_of_queue = asyncio.Lock()
        self._freed = asyncio.Event()
        self._loans: list[contextlib.ExitStack] = []

    async def reserve(self, num_blocks: int, on_end: contextlib.ExitStack) -> None:
        """Waits for room, and keeps it until `on_end` is closed. An oversized prompt goes alone."""
        async with self._head_of_queue:
            while self._reserved and self._reserved + num_blocks > self._max_blocks:
                if self._loans:
                    self._loans[-1].close()
                    continue
                self._freed.clear()
                await self._freed.wait()
            self._reserved += num_blocks
            on_end.callback(self._free, num_blocks)

    def lend(self, num_blocks: int, loan: contextlib.ExitStack) -> bool:
        """Reserves room for a loan if it is free now. Closes `loan` if a prompt then needs it."""
        if self._head_of_queue.locked() or self._reserved + num_blocks > self._max_blocks:
            return False
        self._reserved += num_blocks
        self._loans.append(loan)
        loan.callback(self._free, num_blocks)
        loan.callback(self._loans.remove, loan)
        return True

    def _free(self, num_blocks: int) -> None:
        self._reserved -= num_blocks
        self._freed.set()
