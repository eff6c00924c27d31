import contextlib
import functools
import hashlib
import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from redis.asyncio.client import PubSub
from redis.exceptions import MovedError, NoScriptError

from kvrelay.errors import SetupError, first_line
from kvrelay_registry import redis_client
from kvrelay_registry.batcher import Batcher
from kvrelay_registry.redis_client import TIMEOUT_S, Topology
from kvrelay_registry.store import StoreUnavailable, Table

_MAX_FEED_BATCH = 1000

# Every script starts by dropping what has expired, so no reader sees it and no reaper is needed.
_EXPIRE = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)) do
  redis.call('HDEL', KEYS[1], key)
  redis.call('ZREM', KEYS[2], key)
end
"""
_ITEMS = _EXPIRE + "return redis.call('HGETALL', KEYS[1])"
# Each operation is a key, the expected value, the new value and its life, or 0 for only a read.
# Values are never empty, so the empty string stands for an absent entry. Returns what each found.
_OPERATE = (
    _EXPIRE
    + """
local found = {}
for i = 2, #ARGV, 4 do
  local key, expected, new, ttl_ms = ARGV[i], ARGV[i + 1], ARGV[i + 2], tonumber(ARGV[i + 3])
  found[#found + 1] = redis.call('HGET', KEYS[1], key) or ''
  if ttl_ms > 0 and found[#found] == expected then
    if new == '' then
      redis.call('HDEL', KEYS[1], key)
      redis.call('ZREM', KEYS[2], key)
    else
      redis.call('HSET', KEYS[1], key, new)
      redis.call('ZADD', KEYS[2], now + ttl_ms, key)
      -- The table expires with its last entry, so a stopped fleet leaves no key behind.
      if redis.call('PTTL', KEYS[1]) < ttl_ms then
        redis.call('PEXPIRE', KEYS[1], ttl_ms)
        redis.call('PEXPIRE', KEYS[2], ttl_ms)
      end
    end
    if new ~= expected then redis.call('PUBLISH', ARGV[1], key) end
  end
end
return found
"""
)
_DIGESTS = {script: hashlib.sha1(script.encode()).hexdigest() for script in (_ITEMS, _OPERATE)}

_Operation = tuple[str, bytes, bytes, int]


def _name(table: Table, part: str) -> str:
    return f"kvrelay:v1:{{{table}}}:{part}"


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except redis_client.ERRORS as error:
        raise StoreUnavailable(first_line(error)) from error


class _RedisFeed:
    """Hears the changed keys that the _OPERATE script publishes."""

    def __init__(self, pubsub: PubSub) -> None:
        self._pubsub = pubsub

    async def changed_keys(self, timeout_s: float) -> set[str]:
        keys: set[str] = set()
        with _store_errors():
            for _ in range(_MAX_FEED_BATCH):
                message = await self._pubsub.get_message(timeout=0 if keys else timeout_s)
                if message is None:
                    break
                if message["type"] == "message":
                    keys.add(message["data"].decode())
        return keys


class RedisStore:
    """The store that registry replicas share, on Redis.

    A table is a hash of values and a sorted set of deadlines, by Redis's own clock. Both keys carry
    the schema version and one hash tag, so that a script touches a single Redis Cluster slot.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        # Operations go in batches, since a round trip costs far more than one more operation.
        self._batchers = {
            table: Batcher(functools.partial(self._operate, table)) for table in Table
        }

    @classmethod
    async def connect(cls, url: str) -> "RedisStore":
        """Raises SetupError, without the URL's password, if Redis does not answer."""
        store = cls(redis_client.open_redis(url))
        try:
            for table in Table:
                await store.items(table)
        except (StoreUnavailable, TypeError) as error:  # redis-py checks a URL's options late.
            await store.close()
            is_cluster = isinstance(error.__cause__, MovedError)
            cause = "it is a cluster, so write redis+cluster://" if is_cluster else error
            raise SetupError(f"cannot use Redis at {redis_client.place_of(url)}: {cause}") from None
        return store

    async def get(self, table: Table, key: str) -> bytes | None:
        return await self._batchers[table].submit((key, b"", b"", 0)) or None

    async def swap(
        self, table: Table, key: str, expected: bytes | None, new: bytes | None, ttl_s: float
    ) -> bool:
        operation = key, expected or b"", new or b"", max(1, round(ttl_s * 1000))
        return await self._batchers[table].submit(operation) == (expected or b"")

    async def items(self, table: Table) -> dict[str, bytes]:
        flat = await self._run(_ITEMS, table)
        return {key.decode(): value for key, value in zip(flat[::2], flat[1::2], strict=True)}

    @contextlib.asynccontextmanager
    async def feed(self, table: Table) -> AsyncIterator[_RedisFeed]:
        async with self._topology.subscriber() as server, server.pubsub() as pubsub:
            with _store_errors():
                await pubsub.subscribe(_name(table, "changes"))
                await pubsub.get_message(timeout=TIMEOUT_S)  # Redis's confirmation.
            yield _RedisFeed(pubsub)

    async def close(self) -> None:
        for batcher in self._batchers.values():
            await batcher.close()
        await self._topology.close()

    async def _operate(self, table: Table, operations: list[_Operation]) -> list[bytes]:
        arguments = itertools.chain.from_iterable(operations)
        return list(await self._run(_OPERATE, table, _name(table, "changes"), *arguments))

    async def _run(self, script: str, table: Table, *arguments: object) -> Any:
        client = self._topology.client
        rest = 2, _name(table, "values"), _name(table, "deadlines"), *arguments
        with _store_errors():
            try:
                return await client.evalsha(_DIGESTS[script], *rest)
            except NoScriptError:
                # SCRIPT LOAD would need every master of a cluster to be up.
                return await client.eval(script, *rest)
