"""The registry's check for `kvrelay doctor`."""

import asyncio

from kvrelay_registry.redis_client import place_of
from kvrelay_registry.redis_store import RedisStore


def check_redis(url: str) -> str:
    """Checks for `kvrelay doctor` that the registry can use this Redis. Raises SetupError."""

    async def check() -> None:
        store = await RedisStore.connect(url)
        await store.close()

    asyncio.run(check())
    return f"it takes writes at {place_of(url)}"
