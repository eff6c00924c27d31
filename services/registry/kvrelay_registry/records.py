from collections.abc import Callable
from typing import Generic, TypeVar

from google.protobuf.message import Message

from kvrelay_registry.store import Store, StoreUnavailable, Table

Record = TypeVar("Record", bound=Message)
Request = TypeVar("Request")
After = TypeVar("After", bound=Message | None)

# Every attempt that fails is another writer's success, so this bounds concurrent writers.
_MAX_ATTEMPTS = 64


class Records(Generic[Record]):
    """One table of the store, changed only by rules and under compare-and-set."""

    def __init__(self, store: Store, table: Table, kind: type[Record], lease_s: float) -> None:
        self._store = store
        self._table = table
        self._kind = kind
        self._lease_s = lease_s

    async def apply(
        self, key: str, rule: Callable[[Record | None, Request], After], request: Request
    ) -> After:
        """Stores what the rule returns for one more lease, unless that is the record it got."""
        for _ in range(_MAX_ATTEMPTS):
            stored = await self._store.get(self._table, key)
            before = None if stored is None else self._kind.FromString(stored)
            after = rule(before, request)
            new = None if after is None else after.SerializeToString(deterministic=True)
            unchanged = after is before
            if unchanged or await self._store.swap(self._table, key, stored, new, self._lease_s):
                return after
        raise StoreUnavailable(f"too many writers are changing {key}")

    async def get(self, key: str) -> Record | None:
        stored = await self._store.get(self._table, key)
        return None if stored is None else self._kind.FromString(stored)

    async def all(self) -> list[Record]:
        items = await self._store.items(self._table)
        return [self._kind.FromString(items[key]) for key in sorted(items)]
