"""Follows the workers in the store, and streams their changes to gateways."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator

from kvrelay.telemetry.logs import OutageLog
from kvrelay.v1.fleet_pb2 import Member
from kvrelay.v1.registry_pb2 import MemberRecord, WatchWorkersResponse
from kvrelay_registry import rules
from kvrelay_registry.local_records import LocalRecords
from kvrelay_registry.memory_store import KeyFeed
from kvrelay_registry.store import Feed, Store, StoreUnavailable, Table

log = logging.getLogger(__name__)

# The feed says nothing of expiry or of a wiped store; reading the whole table finds both.
_REREAD_INTERVAL_S = 1.0
# A watcher gets a message this often, even if nothing has changed.
_KEEPALIVE_INTERVAL_S = 2.0
# So that a large fleet's heartbeats reach each watcher in a few messages.
_GATHER_S = 0.02


class WorkerWatch:
    """Follows the store's workers once for a replica, and feeds every WatchWorkers call."""

    def __init__(self, store: Store, lease_s: float) -> None:
        self._store = store
        self.local = LocalRecords(lease_s)
        self._members: dict[str, bytes] = {}
        self._watchers: set[KeyFeed] = set()
        # Why the store is down. None: it is up.
        self._failure: str | None = "it has not been read yet"
        self._outage = OutageLog(log)

    @property
    def store_is_up(self) -> bool:
        return self._failure is None

    def require_store(self) -> None:
        """Raises StoreUnavailable while the store is down.

        Reads need this too: a store that takes no writes may still answer them, with stale records.
        """
        if self._failure is not None:
            raise StoreUnavailable(self._failure)

    def num_stored(self) -> int:
        """How many workers the store had when it was last up."""
        return len(self._members)

    def num_workers(self) -> int:
        """How many workers hold a lease, as far as this replica knows."""
        if self.store_is_up:
            return len(self._members)
        partial = self._partial_response()
        return len(partial.members) + len(partial.unheard)

    def last_known(self, key: str) -> MemberRecord | None:
        """A worker's record without asking the store: the local one, or else the last read."""
        return self.local.get(key) if key in self.local else self._stored(key)

    async def run(self) -> None:
        """Follows the store until it is cancelled, and retries through any outage."""
        while True:
            try:
                # First, since a failure is what makes the store look for a server that has moved.
                await self._store.check()
                async with self._store.feed(Table.WORKERS) as feed:
                    await self._follow(feed)
            except StoreUnavailable as error:
                self._fail(str(error))
                await asyncio.sleep(0.2)

    def _fail(self, cause: str) -> None:
        self._failure = cause
        self._outage.failed("the store is down", cause, kind=cause)
        for watcher in self._watchers:
            watcher.wake()

    async def responses(self) -> AsyncGenerator[WatchWorkersResponse, None]:
        """One watcher's messages: a snapshot, and then the changes.

        If the store goes down, it yields what this replica knows, and raises StoreUnavailable.
        """
        watcher = KeyFeed()
        self._watchers.add(watcher)
        try:
            keys = set(self._members)
            snapshot = True
            while self.store_is_up:
                yield WatchWorkersResponse(
                    snapshot=snapshot,
                    members=map(self._member, keys & self._members.keys()),
                    removed_ids=keys - self._members.keys(),
                )
                keys = await watcher.changed_keys(_KEEPALIVE_INTERVAL_S)
                snapshot = False
            # The call ends even so, since another replica may have a store.
            yield self._partial_response()
            self.require_store()
        finally:
            self._watchers.remove(watcher)

    def _partial_response(self) -> WatchWorkersResponse:
        """What this replica knows without the store: its local records, and the stale rest."""
        local = self.local.all()
        return WatchWorkersResponse(
            partial=True,
            members=[rules.member(record) for record in local.values() if record],
            removed_ids=[key for key, record in local.items() if not record],
            unheard=map(self._member, self._members.keys() - local.keys()),
        )

    def _stored(self, key: str) -> MemberRecord | None:
        return MemberRecord.FromString(self._members[key]) if key in self._members else None

    def _member(self, key: str) -> Member:
        return rules.member(MemberRecord.FromString(self._members[key]))

    async def reread(self) -> None:
        """Reads the whole table of workers, and marks the store as up."""
        stored = await self._store.items(Table.WORKERS)
        for key in stored.keys() | self._members.keys():
            self._set(key, stored.get(key))
        self.local.reconcile(self._stored)
        self._outage.worked("the store is up again")
        self._failure = None

    async def _follow(self, feed: Feed) -> None:
        while True:
            await self.reread()
            deadline = time.monotonic() + _REREAD_INTERVAL_S
            while (left_s := deadline - time.monotonic()) > 0:
                keys = list(await feed.changed_keys(left_s))
                values = await asyncio.gather(*(self._store.get(Table.WORKERS, k) for k in keys))
                for key, value in zip(keys, values, strict=True):
                    self._set(key, value)
                await asyncio.sleep(_GATHER_S)
            await self._store.check()

    def _set(self, key: str, value: bytes | None) -> None:
        if self._members.get(key) == value:
            return
        if value is None:
            del self._members[key]
        else:
            self._members[key] = value
        for watcher in self._watchers:
            watcher.add(key)
