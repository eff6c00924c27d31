"""The store on Redis.

A table is a hash of values and a sorted set of deadlines, by Redis's own clock. Both keys carry
the schema version and one hash tag, so that a script touches a single Redis Cluster slot.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvrelay.errors import SetupError, first_line
from kvrelay_registry.store import StoreUnavailable, Table

_TIMEOUT_S = 2.0
_MAX_CONNECTIONS = 64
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
_GET = _EXPIRE + "return redis.call('HGET', KEYS[1], ARGV[1])"
_ITEMS = _EXPIRE + "return redis.call('HGETALL', KEYS[1])"
# Values are never empty, so the empty string stands for an absent entry.
_SWAP = (
    _EXPIRE
    + """
local key, expected, new, ttl_ms = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
if (redis.call('HGET', KEYS[1], key) or '') ~= expected then return 0 end
if new == '' then
  redis.call('HDEL', KEYS[1], key)
  redis.call('ZREM', KEYS[2], key)
else
  redis.call('HSET', KEYS[1], key, new)
  redis.call('ZADD', KEYS[2], now + ttl_ms, key)
  -- The table outlives its last entry by nothing, so a stopped fleet leaves no key behind.
  if redis.call('PTTL', KEYS[1]) < ttl_ms then
    redis.call('PEXPIRE', KEYS[1], ttl_ms)
    redis.call('PEXPIRE', KEYS[2], ttl_ms)
  end
end
if new ~= expected then redis.call('PUBLISH', ARGV[5], key) end
return 1
"""
)


def _name(table: Table, part: str) -> str:
    return f"kvrelay:v1:{{{table}}}:{part}"


def _keys(table: Table) -> list[str]:
    return [_name(table, "values"), _name(table, "deadlines")]


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        raise StoreUnavailable(first_line(error)) from error


class _RedisFeed:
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
    def __init__(self, client: Redis) -> None:
        self._client = client
        self._get = client.register_script(_GET)
        self._items = client.register_script(_ITEMS)
        self._swap = client.register_script(_SWAP)

    @classmethod
    async def connect(cls, url: str) -> "RedisStore":
        """Raises SetupError, without the URL's password, if Redis does not answer."""
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_MAX_CONNECTIONS,
                timeout=_TIMEOUT_S,
                socket_timeout=_TIMEOUT_S,
                socket_connect_timeout=_TIMEOUT_S,
                # One more try, for a kept connection that Redis has since closed.
                retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
            )
        except ValueError:
            raise SetupError("--redis-url must look like redis://HOST:PORT/DB") from None
        store = cls(Redis.from_pool(pool))
        try:
            await store.items(Table.WORKERS)
        except StoreUnavailable as error:
            await store.close()
            parts = urlsplit(url)
            where = parts.netloc.rpartition("@")[2] or parts.path
            raise SetupError(f"cannot use Redis at {where}: {error}") from None
        return store

    async def get(self, table: Table, key: str) -> bytes | None:
        with _store_errors():
            value: bytes | None = await self._get(_keys(table), [key])
        return value

    async def swap(
        self, table: Table, key: str, expected: bytes | None, new: bytes | None, ttl_s: float
    ) -> bool:
        ttl_ms = max(1, round(ttl_s * 1000))
        arguments: list[Any] = [key, expected or b"", new or b"", ttl_ms, _name(table, "changes")]
        with _store_errors():
            return bool(await self._swap(_keys(table), arguments))

    async def items(self, table: Table) -> dict[str, bytes]:
        with _store_errors():
            flat = await self._items(_keys(table))
        return {key.decode(): value for key, value in zip(flat[::2], flat[1::2], strict=True)}

    @contextlib.asynccontextmanager
    async def feed(self, table: Table) -> AsyncIterator[_RedisFeed]:
        async with self._client.pubsub() as pubsub:
            with _store_errors():
                await pubsub.subscribe(_name(table, "changes"))
                await pubsub.get_message(timeout=_TIMEOUT_S)  # Redis's confirmation.
            yield _RedisFeed(pubsub)

    async def close(self) -> None:
        await self._client.aclose()
