"""Batches concurrent operations, so that they share one round trip to Redis."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from kvrelay.tasks import Tasks

Item = TypeVar("Item")
Reply = TypeVar("Reply")

_MAX_BATCH = 256


class Batcher(Generic[Item, Reply]):
    """Makes one call at a time, and gathers the items that come meanwhile into the next call."""

    def __init__(self, call: Callable[[list[Item]], Awaitable[list[Reply]]]) -> None:
        self._call = call
        self._waiting: dict[asyncio.Future[Reply], Item] = {}
        self._tasks = Tasks()
        self._is_calling = False

    async def submit(self, item: Item) -> Reply:
        """Adds an item to the next call, and returns its reply or raises that call's error."""
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting[reply] = item
        if not self._is_calling:
            self._is_calling = True
            self._tasks.spawn(self._drain())
        try:
            return await reply
        finally:
            self._waiting.pop(reply, None)

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _drain(self) -> None:
        while futures := list(self._waiting)[:_MAX_BATCH]:
            try:
                replies = await self._call([self._waiting.pop(future) for future in futures])
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
            else:
                for future, reply in zip(futures, replies, strict=True):
                    if not future.done():
                        future.set_result(reply)
        self._is_calling = False
