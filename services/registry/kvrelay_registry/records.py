"""Reads and changes proto records in the store, safely among several replicas."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from google.protobuf.message import Message

from kvrelay_registry.rules import Refusal
from kvrelay_registry.store import Store, StoreUnavailable, Table

Record = TypeVar("Record", bound=Message)
Request = TypeVar("Request")
After = TypeVar("After", bound=Message | None)

# Every attempt that fails is another writer's success, so this bounds concurrent writers.
_MAX_ATTEMPTS = 64
_MAX_GUESSES = 4096
_MAX_GUESS_BYTES = 16 << 10


class Records(Generic[Record]):
    """One table of proto records, which the functions in rules.py change by compare-and-set."""

    def __init__(self, store: Store, table: Table, kind: type[Record], lease_s: float) -> None:
        self._store = store
        self._table = table
        self._kind = kind
        self._lease_s = lease_s
        # A cache of the values that this replica last wrote, oldest first.
        self._written: OrderedDict[str, bytes] = OrderedDict()

    async def apply(
        self, key: str, rule: Callable[[Record | None, Request], After], request: Request
    ) -> After:
        """Runs the rule on the key's record. A new record that it returns is kept for a lease."""
        # Guessing that the record is as this replica last wrote it saves a read. The swap checks.
        stored = self._written.pop(key, None)
        is_guess = True
        for _ in range(_MAX_ATTEMPTS):
            before = None if stored is None else self._kind.FromString(stored)
            try:
                after = rule(before, request)
            except Refusal:
                if not is_guess:
                    raise
            else:
                is_changed = after is not before
                if is_changed and await self._swap(key, stored, after):
                    return after
                # With nothing to write, no swap would catch a wrong guess.
                if not is_changed and not is_guess:
                    return after
            stored = await self._store.get(self._table, key)
            is_guess = False
        raise StoreUnavailable(f"too many writers are changing {key}")

    async def _swap(self, key: str, stored: bytes | None, after: Message | None) -> bool:
        new = None if after is None else after.SerializeToString(deterministic=True)
        if not await self._store.swap(self._table, key, stored, new, self._lease_s):
            return False
        if new is not None and len(new) <= _MAX_GUESS_BYTES:
            self._written[key] = new
            if len(self._written) > _MAX_GUESSES:
                self._written.popitem(last=False)
        return True

    async def get(self, key: str) -> Record | None:
        stored = await self._store.get(self._table, key)
        return None if stored is None else self._kind.FromString(stored)

    async def sample(self, max_count: int, max_bytes: int) -> tuple[list[Record], int]:
        """Returns some of the records, and how many there are in all."""
        sample = await self._store.sample(self._table, max_count, max_bytes)
        return [self._kind.FromString(value) for value in sample.values], sample.total

    async def all(self) -> list[Record]:
        items = await self._store.items(self._table)
        return [self._kind.FromString(items[key]) for key in sorted(items)]
