from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.addresses import LOOPBACK
from kvrelay.network import Network
from kvrelay.reasons import Fallback
from kvrelay.v1.fleet_pb2 import DataEndpoint, NpuDevice
from kvrelay_worker.ascend.devices import DeviceHints
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.grants import Grants

DEFAULT_PULL_TIMEOUT_S = 20.0


class PullError(Exception):
    """The pull failed. Its destination blocks may hold anything, and are no longer written."""

    reason = Fallback.PULL_FAILED


class Unusable(PullError):
    """The transport cannot work between these two ranks, though another may."""


class TransportBroken(PullError):
    """No pull will work until the worker is restarted."""

    reason = Fallback.TRANSPORT_BROKEN


class ChecksumMismatch(PullError):
    reason = Fallback.CHECKSUM_MISMATCH


@dataclass(frozen=True)
class RankSettings:
    rank: int = 0
    host: str = LOOPBACK
    advertise_host: str = LOOPBACK
    # Where the rank serves its blocks. 0 picks a free port.
    port: int = 0
    serves_blocks: bool = True
    pull_timeout_s: float = DEFAULT_PULL_TIMEOUT_S
    verify: str = "sample"
    network: Network = field(default_factory=Network)
    hints: DeviceHints = field(default_factory=DeviceHints)


@dataclass(frozen=True)
class Registration:
    # None unless the rank serves its cache.
    endpoint: DataEndpoint | None = None
    device: NpuDevice | None = None
    # See Layout.rows.
    rows: str = ""


class Link(Protocol):
    """A way to one rank of one incarnation. Several threads may pull through it at once."""

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """Returns once every byte is in the cache. Raises PullError, in bounded time."""

    def close(self) -> None:
        """Called when no pull is running."""


class Transport(Protocol):
    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        """Called once. With `grants`, it serves the cache.

        Raises SetupError for a cache that it cannot move.
        """

    def fence(self) -> Callable[[], None]:
        """Marks the device's work so far. What it returns waits for that work, from any thread."""

    def connect(self, peer: DataEndpoint) -> Link:
        """Does no I/O: a link reaches its peer at its first pull, and again after a failure."""

    def close(self) -> None: ...
