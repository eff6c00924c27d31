from dataclasses import dataclass
from typing import Protocol

from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.cache import Cache
from kvrelay_worker.plan import Plan
from kvrelay_worker.transports.grants import Grants


class PullError(Exception):
    """The pull failed. Its destination blocks may hold anything, and are no longer written."""


@dataclass(frozen=True)
class Listen:
    """Where a rank serves its blocks."""

    rank: int
    host: str
    advertise_host: str
    # 0 picks a free port.
    port: int


class Link(Protocol):
    """A way to one rank of one incarnation. Several threads may pull through it at once."""

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """Returns once every byte is in the cache. Raises PullError, in bounded time."""

    def close(self) -> None:
        """Called when no pull is running."""


class Transport(Protocol):
    def register(self, cache: Cache, grants: Grants | None) -> DataEndpoint | None:
        """Called once. With `grants`, serves the cache, and returns where.

        Raises SetupError for a cache that it cannot move.
        """

    def connect(self, peer: DataEndpoint) -> Link:
        """Does no I/O: a link reaches its peer at its first pull, and again after a failure."""

    def close(self) -> None: ...
