"""A queue that batches items for a pipe."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# A batch takes no further item once it has this much.
MAX_BATCH_BYTES = 1 << 20
# Of the event loop, from `put` until an idle writer has the item.
_TURNS_TO_SEND = 2


class Outbox(Generic[T]):
    """Collects items from many tasks for the one task that writes to a pipe.

    The queue is unbounded, so each caller must bound what one request may put in it.
    """

    def __init__(self, size_bytes: Callable[[T], int] = lambda item: 0) -> None:
        self._items: deque[T] = deque()
        self._size_bytes = size_bytes
        self._filled = asyncio.Event()

    def put(self, item: T, can_wait: bool = False) -> None:
        """An item that can wait goes out with the next that cannot."""
        self._items.append(item)
        if not can_wait:
            self._filled.set()

    def clear(self) -> None:
        self._items.clear()
        self._filled.clear()

    async def take(self) -> list[T]:
        """Waits for an item, then returns all that fit in one message."""
        await self._filled.wait()
        # Tasks that one engine step woke are still running; let them join the batch.
        await asyncio.sleep(0)
        batch = []
        size = 0
        while self._items and size < MAX_BATCH_BYTES:
            batch.append(self._items.popleft())
            size += self._size_bytes(batch[-1])
        if not self._items:
            self._filled.clear()
        return batch


async def let_it_leave(more_turns: int = 0) -> None:
    """Lets an idle writer send what has been put, before the caller goes on to slower work."""
    for _ in range(_TURNS_TO_SEND + more_turns):
        await asyncio.sleep(0)
