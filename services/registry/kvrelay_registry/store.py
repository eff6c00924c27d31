"""What the registry needs of a store."""

from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from typing import Protocol


class Table(StrEnum):
    WORKERS = "workers"
    HANDOFFS = "handoffs"
    DIGESTS = "digests"


class StoreUnavailable(Exception):
    """Raised by any store call. A write may or may not have happened."""


class Feed(Protocol):
    async def changed_keys(self, timeout_s: float) -> set[str]:
        """Waits for keys that were given a new value or deleted. Empty after `timeout_s`.

        This is a hint: it leaves out expiry, and may lose changes while the store is down.
        """


class Store(Protocol):
    """Tables of bytes in which every entry expires."""

    async def get(self, table: Table, key: str) -> bytes | None: ...

    async def swap(
        self, table: Table, key: str, expected: bytes | None, new: bytes | None, ttl_s: float
    ) -> bool:
        """Writes `new` for `ttl_s`, if the entry still equals `expected`. None means absent."""

    async def items(self, table: Table) -> dict[str, bytes]: ...

    def feed(self, table: Table) -> AbstractAsyncContextManager[Feed]: ...

    async def close(self) -> None: ...
