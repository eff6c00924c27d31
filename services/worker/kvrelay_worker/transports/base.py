"""What a transport implements. The source is the owner's rank, and the reader the claimant's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.fleet.reasons import Fallback
from kvrelay.net.addresses import LOOPBACK
from kvrelay.net.network import Network
from kvrelay.v1.fleet_pb2 import DataEndpoint, NpuDevice
from kvrelay_worker.ascend.devices import DeviceHints
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.grants import Grants

DEFAULT_PULL_TIMEOUT_S = 20.0


class PullError(Exception):
    """The pull failed. Its destination blocks may hold anything.

    They are no longer written, unless this is a StillWriting.
    """

    reason = Fallback.PULL_FAILED


class PeerSilent(PullError):
    """The peer did not answer in time, so the pulls that wait for it need not try."""


class TransportFailed(PullError):
    """The transport's own path to the peer failed, so another transport may work."""


class TransportSilent(PeerSilent, TransportFailed):
    """A timeout on that path. The path may be at fault, or the peer."""


class StillWriting(TransportSilent):
    """The read could not be stopped. Its blocks must stay out of use until `has_ended` is true.

    `has_ended` does not block, and any thread may call it. It may never become true.
    """

    def __init__(self, message: str, has_ended: Callable[[], bool] = lambda: False) -> None:
        super().__init__(message)
        self.has_ended = has_ended


class Unusable(TransportFailed):
    """The transport cannot work between these two ranks, though another may."""


class TransportBroken(Unusable):
    """No pull over this transport will work until the worker is restarted."""

    reason = Fallback.TRANSPORT_BROKEN


class NotConfirmed(PullError):
    """The source no longer holds the blocks that were read, or could not be asked."""

    reason = Fallback.NOT_CONFIRMED


class ChecksumMismatch(PullError):
    """The bytes that arrived are not those that the source holds."""

    reason = Fallback.CHECKSUM_MISMATCH


@dataclass(frozen=True)
class RankSettings:
    """The part of a worker's settings that one rank and its transports use."""

    rank: int = 0
    host: str = LOOPBACK
    advertise_host: str = LOOPBACK
    # Where the rank serves its blocks. 0 picks a free port.
    port: int = 0
    serves_blocks: bool = True
    pull_timeout_s: float = DEFAULT_PULL_TIMEOUT_S
    verify: str = "auto"
    network: Network = field(default_factory=Network)
    hints: DeviceHints = field(default_factory=DeviceHints)
    # Whether the operator named the transports, and so chose any that does not encrypt.
    is_named: bool = True
    # What follows the colon in a transport's name, as in nixl:LIBFABRIC.
    backend: str = ""


@dataclass(frozen=True)
class Registration:
    """What a transport tells peers about this rank."""

    # Where readers reach the rank. None if it serves no blocks.
    endpoint: DataEndpoint | None = None
    device: NpuDevice | None = None


class Link(Protocol):
    """A reader's connection to one source, until that restarts. Threads may pull concurrently."""

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        """Returns once every byte is in the cache. Raises PullError, in bounded time."""

    def close(self) -> None:
        """Closes the link. The caller makes sure that no pull is running."""


class Transport(Protocol):
    """One way to move blocks: it serves this rank's cache, and makes links to other ranks'."""

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        """Sets the transport up for the cache, once. With `grants`, also serves it to readers.

        Raises SetupError for a cache that the transport cannot move.
        """

    def connect(self, peer: DataEndpoint) -> Link:
        """Makes a link without I/O. The link dials at its first pull, and again after a failure."""

    def close(self) -> None: ...
