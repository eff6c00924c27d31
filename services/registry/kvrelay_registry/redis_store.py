"""The store on Redis, which several registry replicas can share."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from redis.asyncio.client import PubSub
from redis.exceptions import MovedError, NoPermissionError, NoScriptError

from kvrelay.errors import SetupError, first_line
from kvrelay_registry import redis_client, redis_scripts
from kvrelay_registry.batcher import Batcher
from kvrelay_registry.redis_client import TIMEOUT_S, Topology
from kvrelay_registry.store import Sample, StoreUnavailable, Table

_MAX_FEED_BATCH = 1000

_ACL_HINT = "its user needs to read, write, run scripts and use channels in ~kvrelay:* &kvrelay:*"

# For the OPERATE script: a key, its expected and its new value, and a TTL in ms (0: only read).
_Operation = tuple[str, bytes, bytes, int]


def _name(table: Table, part: str) -> str:
    return f"kvrelay:v1:{{{table}}}:{part}"


@functools.cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode()).hexdigest()


def _explain(error: StoreUnavailable) -> str:
    if isinstance(error.__cause__, MovedError):
        return "it is a cluster, so write redis+cluster://"
    # A refusal within a script has no class of its own.
    if isinstance(error.__cause__, NoPermissionError) or re.search("user exec|ACL", str(error)):
        return f"{error}; {_ACL_HINT}"
    return str(error)


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    """Turns any error from redis-py into StoreUnavailable."""
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        yield
    except Exception as error:  # In odd states, redis-py raises more than its own errors.
        raise StoreUnavailable(first_line(error).partition(" script: ")[0]) from error
    finally:
        # redis-py sends within wait_for, which in Python 3.11 can swallow a cancellation.
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError


class _RedisFeed:
    """A subscription to the changed keys that the scripts publish."""

    def __init__(self, pubsub: PubSub, failure: Callable[[], str | None]) -> None:
        self._pubsub = pubsub
        self._failure = failure

    async def changed_keys(self, timeout_s: float) -> set[str]:
        keys: set[str] = set()
        with _store_errors():
            for _ in range(_MAX_FEED_BATCH):
                message = await self._pubsub.get_message(timeout=0 if keys else timeout_s)
                if message is None:
                    break
                if message["type"] == "message":
                    keys.add(message["data"].decode())
        # After any call's failure, this connection too may be to a server that is out of use.
        if failure := self._failure():
            raise StoreUnavailable(failure)
        return keys - {""}  # The CHECK script publishes the empty key.


class RedisStore:
    """The store that registry replicas share, on Redis.

    A table is a hash of values and a sorted set of deadlines, by Redis's own clock. Both keys carry
    the schema version and one hash tag, so that a script touches a single Redis Cluster slot.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._failure: str | None = None
        # Operations go in batches, since a round trip costs far more than one more operation.
        self._batchers = {
            table: Batcher(functools.partial(self._operate, table)) for table in Table
        }

    @classmethod
    async def connect(cls, url: str) -> "RedisStore":
        """Connects, and checks that Redis allows all that the registry needs.

        Raises SetupError, without the URL's password, if it does not.
        """
        store = cls(redis_client.open_redis(url))
        try:
            await store.check()
            async with store.feed(Table.WORKERS):
                await store.items(Table.WORKERS)
                await store.get(Table.WORKERS, "")
        except StoreUnavailable as error:
            await store.close()
            place = redis_client.place_of(url)
            raise SetupError(f"cannot use Redis at {place}: {_explain(error)}") from None
        return store

    async def check(self) -> None:
        for table in Table:  # In a cluster, each may be on another node.
            await self._run(redis_scripts.CHECK, table, _name(table, "changes"))

    async def get(self, table: Table, key: str) -> bytes | None:
        return await self._batchers[table].submit((key, b"", b"", 0)) or None

    async def swap(
        self, table: Table, key: str, expected: bytes | None, new: bytes | None, ttl_s: float
    ) -> bool:
        operation = key, expected or b"", new or b"", max(1, round(ttl_s * 1000))
        found = await self._batchers[table].submit(operation)
        return found == (expected or b"")

    async def items(self, table: Table) -> dict[str, bytes]:
        flat = await self._run(redis_scripts.ITEMS, table)
        return {key.decode(): value for key, value in zip(flat[::2], flat[1::2], strict=True)}

    async def sample(self, table: Table, max_count: int, max_bytes: int) -> Sample:
        total, *values = await self._run(redis_scripts.SAMPLE, table, max_count, max_bytes)
        return Sample(values, total)

    @contextlib.asynccontextmanager
    async def feed(self, table: Table) -> AsyncIterator[_RedisFeed]:
        self._failure = None
        async with contextlib.AsyncExitStack() as stack:
            with _store_errors():
                server = await stack.enter_async_context(self._topology.subscriber())
                pubsub = await stack.enter_async_context(server.pubsub())
                await pubsub.subscribe(_name(table, "changes"))
                await pubsub.get_message(timeout=TIMEOUT_S)  # Redis's confirmation.
            yield _RedisFeed(pubsub, lambda: self._failure)

    async def close(self) -> None:
        for batcher in self._batchers.values():
            await batcher.close()
        await self._topology.close()

    async def _operate(self, table: Table, operations: list[_Operation]) -> list[bytes]:
        arguments = itertools.chain.from_iterable(operations)
        channel = _name(table, "changes")
        return list(await self._run(redis_scripts.OPERATE, table, channel, *arguments))

    async def _run(self, script: str, table: Table, *arguments: object) -> Any:
        client = self._topology.client
        rest = 2, _name(table, "values"), _name(table, "deadlines"), *arguments
        try:
            with _store_errors():
                try:
                    return await client.evalsha(_digest(script), *rest)
                except NoScriptError:
                    # SCRIPT LOAD would need every master of a cluster to be up.
                    return await client.eval(script, *rest)
        except StoreUnavailable as error:
            self._failure = str(error)
            with _store_errors():
                await self._topology.start_afresh()
            raise
