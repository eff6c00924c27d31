"""A queue that batches items for a pipe."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from kvrelay.net.pipe import Pipe

T = TypeVar("T")

# A batch takes no further item once it has this much.
MAX_BATCH_BYTES = 1 << 20
# Of the event loop, from `put` until the item is written.
_TURNS_TO_SEND = 2


class Outbox(Generic[T]):
    """Collects items from many tasks, and writes those that come together as one message.

    The queue is unbounded, so each caller must bound what one request may put in it.
    """

    def __init__(self, size_bytes: Callable[[T], int] = lambda item: 0) -> None:
        self._items: deque[T] = deque()
        self._size_bytes = size_bytes
        self._outlet: tuple[Pipe[Any], Callable[[list[T]], Message]] | None = None
        # Whether it holds an item that cannot wait.
        self._is_due = False

    def put(self, item: T, can_wait: bool = False) -> None:
        """An item that can wait goes out with the next that cannot, or at `hurry`."""
        self._items.append(item)
        if not (can_wait or self._is_due):
            self.hurry()

    def hurry(self) -> None:
        """Sends all that it holds, once the tasks that are ready have had their turn."""
        if self._items:
            self._is_due = True
            loop = asyncio.get_running_loop()
            # Tasks that one engine step woke are still waking others; let those join the batch.
            loop.call_soon(loop.call_soon, self._write)

    def clear(self) -> None:
        self._items.clear()
        self._is_due = False

    async def pour(self, pipe: Pipe[Any], message_of: Callable[[list[T]], Message]) -> None:
        """Writes to the pipe until it is cancelled. An error of `message_of` ends the pipe."""
        self._outlet = pipe, message_of
        pipe.on_caught_up = self._write
        try:
            self._write()
            await asyncio.Future()
        finally:
            self._outlet = None
            pipe.on_caught_up = None

    def _write(self) -> None:
        if not (self._is_due and self._outlet):
            return
        pipe, message_of = self._outlet
        try:
            while self._items and not pipe.is_behind:
                pipe.write(message_of(self._take_batch()))
        except Exception as error:
            pipe.close(error)
        self._is_due = bool(self._items)

    def _take_batch(self) -> list[T]:
        batch = []
        size = 0
        while self._items and size < MAX_BATCH_BYTES:
            batch.append(self._items.popleft())
            size += self._size_bytes(batch[-1])
        return batch


async def let_it_leave(more_turns: int = 0) -> None:
    """Lets an outbox send what has been put, before the caller goes on to slower work."""
    for _ in range(_TURNS_TO_SEND + more_turns):
        await asyncio.sleep(0)
