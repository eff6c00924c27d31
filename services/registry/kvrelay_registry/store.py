"""The interface between the registry and its store, which is Redis or its own memory."""

from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from typing import NamedTuple, Protocol


class Table(StrEnum):
    """The store's tables. DIGESTS lists the ids of the handoffs for each prompt's digest."""

    WORKERS = "workers"
    HANDOFFS = "handoffs"
    DIGESTS = "digests"


class StoreUnavailable(Exception):
    """The store did not answer, or refused. A write may or may not have happened."""


class Sample(NamedTuple):
    """Some of a table's values, and how many it has in all."""

    values: list[bytes]
    total: int


class Feed(Protocol):
    """A subscription to one table's changes. It omits expiry, and may lose some in an outage."""

    async def changed_keys(self, timeout_s: float) -> set[str]:
        """Waits for keys that were given a new value or deleted. Empty after `timeout_s`."""


class Store(Protocol):
    """What the registry needs of Redis or of memory: tables of bytes whose entries all expire."""

    async def check(self) -> None:
        """Raises StoreUnavailable unless every table takes writes."""

    async def get(self, table: Table, key: str) -> bytes | None: ...

    async def swap(
        self, table: Table, key: str, expected: bytes | None, new: bytes | None, ttl_s: float
    ) -> bool:
        """Writes `new` for `ttl_s`, if the entry still equals `expected`. None means absent."""

    async def items(self, table: Table) -> dict[str, bytes]: ...

    async def sample(self, table: Table, max_count: int, max_bytes: int) -> Sample:
        """Reads values until it reaches either limit."""

    def feed(self, table: Table) -> AbstractAsyncContextManager[Feed]: ...

    async def close(self) -> None: ...
