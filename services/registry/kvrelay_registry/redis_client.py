"""Reaches one Redis server, the master that Sentinels name, or a Redis Cluster."""

import contextlib
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address, parse_addresses

TIMEOUT_S = 2.0
_MAX_CONNECTIONS = 64
_ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)

_FORMS = (
    "--redis-url must look like redis://HOST:PORT/DB, redis+cluster://HOST:PORT,... or"
    " redis+sentinel://HOST:PORT,.../MASTER/DB, with rediss for TLS"
)
_TIMEOUTS: dict[str, Any] = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}


def _once_more() -> Retry:
    """Retries a command once, because Redis may have closed a pooled connection."""
    return Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))


@dataclass
class Topology:
    """The connections to Redis. `client` takes commands, and any Sentinels name its server."""

    client: Any
    sentinels: tuple[Redis, ...] = ()

    def subscriber(self) -> contextlib.AbstractAsyncContextManager[Redis]:
        """Gives a connection on which to subscribe to what `client` publishes."""
        return contextlib.nullcontext(self.client)

    async def start_afresh(self) -> None:
        """Drops idle connections after a failure, since a demoted primary keeps them open."""
        await self.client.connection_pool.disconnect(inuse_connections=False)

    async def close(self) -> None:
        for client in self.client, *self.sentinels:
            await client.aclose()


class _ClusterClient(RedisCluster):
    """A cluster client that follows a redirect to any node.

    redis-py knows only the nodes that have slots, and fails on a redirect to any other.
    """

    def get_node(
        self, host: str | None = None, port: int | None = None, node_name: str | None = None
    ) -> ClusterNode:
        if node_name:
            host, _, digits = node_name.rpartition(":")
            port = int(digits)
        assert host and port
        node = self.new_node(Address(host, port))
        return self.nodes_manager.nodes_cache.setdefault(node.name, node)

    def new_node(self, address: Address) -> ClusterNode:
        return ClusterNode(*address, **self.nodes_manager.connection_kwargs)


class _Cluster(Topology):
    """The connections to a Redis Cluster, where a subscriber needs one of its own to a node."""

    def __init__(self, seeds: list[Address], options: dict[str, Any]) -> None:
        self._seeds = seeds
        self._options = options
        nodes = [ClusterNode(*seed) for seed in seeds]
        self.client = _ClusterClient(
            startup_nodes=nodes, retry=_once_more(), require_full_coverage=False, **options
        )

    async def start_afresh(self) -> None:
        """Restores the URL's hosts as startup nodes.

        redis-py replaces them with the nodes' own addresses, which may all change.
        """
        for node in map(self.client.new_node, self._seeds):
            self.client.nodes_manager.startup_nodes.setdefault(node.name, node)

    @contextlib.asynccontextmanager
    async def subscriber(self) -> AsyncIterator[Redis]:
        """Connects to a random node. Each gets every message, so a retry may use any other."""
        known = [Address(node.host, int(node.port)) for node in self.client.get_nodes()]
        host, port = random.choice(known or self._seeds)
        async with Redis(host=host, port=port, retry=_once_more(), **self._options) as node:
            yield node


def open_redis(url: str) -> Topology:
    """Makes clients from a URL, without connecting. Raises SetupError, without the password."""
    scheme, _, rest = url.partition("://")
    plain_scheme, _, kind = scheme.partition("+")
    try:
        if not kind:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_MAX_CONNECTIONS,
                timeout=TIMEOUT_S,
                retry=_once_more(),
                **_TIMEOUTS,
            )
            return Topology(Redis.from_pool(pool))
        hosts = rest.split("/")[0].split("?")[0].rpartition("@")[2]
        # redis-py reads the user, the password and the query of a URL with one host.
        with_one_host = rest.replace(f"@{hosts}", "@host").replace(hosts, "host")
        parts = urlsplit(f"{plain_scheme}://{with_one_host}")
        options = _TIMEOUTS | dict(parse_url(parts._replace(path="").geturl()))
        del options["host"]
        if options.pop("connection_class", None):
            options["ssl"] = True
        if kind == "cluster" and parts.path in ("", "/", "/0"):
            return _Cluster(parse_addresses(hosts), options)
        if kind == "sentinel":
            return _through_sentinels(parse_addresses(hosts), parts.path, options)
    except (ValueError, TypeError, LookupError, *_ERRORS):
        pass
    raise SetupError(_FORMS)


def _through_sentinels(addresses: list[Address], path: str, options: dict[str, Any]) -> Topology:
    master, _, db = path.strip("/").partition("/")
    if not master:
        raise ValueError
    # The Sentinels take the master's options, but have a user and a password of their own.
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    shared = {name: value for name, value in options.items() if not name.startswith("sentinel_")}
    sentinel_options = shared | login | {"retry": _once_more()}
    kind: Any = Sentinel
    sentinel = kind(addresses, sentinel_kwargs=sentinel_options, **options)
    client = sentinel.master_for(master, db=int(db or 0), retry=_once_more())
    return Topology(client, tuple(sentinel.sentinels))


def place_of(url: str) -> str:
    """Returns a URL's hosts and path, which are safe to show since they hold no password."""
    return url.partition("://")[2].partition("?")[0].rpartition("@")[2]
