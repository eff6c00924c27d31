"""A worker's two parts in moving a running request. The gateway's `relay/moves.py` leads.

1. The old worker says that it is `leaving`, and goes on generating.
2. The new one gets the request and stands by: it renders it, copies the KV so far, and is `ready`.
   If it has no room for that KV, it declines.
3. The old one is told to `stop`. It pins each prompt's KV, and says `moved`.
4. The new one is told to `go_on`. It pulls the last blocks, and generates.

This file has what a whole request does. `vllm_frontend/moves.py` has what each of its prompts does,
and `engine/moves.py` stops the engine.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol

from kvrelay.v1.fleet_pb2 import WorkerStatus
from kvrelay_worker.frontend.migration.journal import Journal


class Movable(Protocol):
    """A prompt that is being answered."""

    def can_move(self) -> bool: ...

    def stop(self) -> None:
        """Has its engine end it at the next token."""


class Departure:
    """Stops a running request so that another worker can go on with it.

    All of its prompts stop, or none.
    """

    def __init__(self, on_stopped: Callable[[], None]) -> None:
        self._on_stopped = on_stopped
        self._running: set[Movable] = set()
        self._has_stopped = False

    def began(self, prompt: Movable) -> None:
        self._running.add(prompt)

    def is_possible(self) -> bool:
        return bool(self._running) and all(prompt.can_move() for prompt in self._running)

    def stop(self) -> None:
        if self.is_possible():
            for prompt in self._running:
                prompt.stop()

    def ended(self, prompt: Movable, has_stopped: bool = False) -> None:
        """Notes a prompt's end, once the journal has all of its tokens. Safe to call twice."""
        self._running.discard(prompt)
        self._has_stopped |= has_stopped
        if self._has_stopped and not self._running:
            self._on_stopped()


class Standby:
    """Holds a request that still runs on another worker, until the gateway says to go on."""

    def __init__(self, journal: Journal, is_wanted: bool) -> None:
        self.is_waiting = is_wanted
        # Events that the old worker may yet send. The rest of the journal will tell.
        self.held_events: deque[bytes] = deque()
        self._journal = journal
        self._over = asyncio.Event()

    async def wait(self) -> None:
        await self._over.wait()

    def go_on(self, rest_of_journal: bytes) -> None:
        self._journal.extend(rest_of_journal)
        self.is_waiting = False
        self._over.set()


class FreeRoom:
    """Shares an engine's free blocks among the prompts that stand by with no copy of their KV."""

    def __init__(self, fresh_status: Callable[[], Awaitable[WorkerStatus]]) -> None:
        self._fresh_status = fresh_status
        self._claimed_blocks: dict[object, int] = {}

    async def claim(self, prompt: object, num_blocks: int) -> bool:
        """Reserves blocks for a prompt, and returns whether that many were free."""
        status = await self._fresh_status()
        # `num_blocks` may be an overestimate: any sequence that the engine takes fits its pool.
        num_blocks = min(num_blocks, status.total_blocks)
        if num_blocks > status.free_blocks - sum(self._claimed_blocks.values()):
            return False
        self._claimed_blocks[prompt] = num_blocks
        return True

    def release(self, prompt: object) -> None:
        """Ends a claim, once the engine's own count has its blocks. Safe to call twice."""
        self._claimed_blocks.pop(prompt, None)
