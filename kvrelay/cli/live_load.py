"""Where `kvrelay balance` gets the live load: from a gateway's memory, or from the registry."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from kvrelay.cli.source import FleetSource, read_registry
from kvrelay.errors import SetupError
from kvrelay.fleet.recent_load import RecentLoad
from kvrelay.net.addresses import Address
from kvrelay.net.network import Network
from kvrelay.replay.trace import Arrival
from kvrelay.v1.fleet_pb2 import Member

_READ_INTERVAL_S = 0.5


class LiveLoad(Protocol):
    def trace(self, model: str, window_s: float) -> list[Arrival]:
        """The model's prompts in the last `window_s`. Raises SetupError."""


def live_load(fleet: FleetSource) -> LiveLoad:
    return _RegistryFollower(fleet.registry, fleet.cluster) if fleet.registry else fleet.gateway


class _RegistryFollower:
    """The registry keeps no history, so this reads it on a thread until the command ends."""

    def __init__(self, replicas: Sequence[Address], network: Network) -> None:
        self._load = RecentLoad()
        self._members: Sequence[Member] = ()
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, args=(replicas, network), daemon=True).start()

    def trace(self, model: str, window_s: float) -> list[Arrival]:
        with self._lock:
            return self._load.arrivals(model, self._members, time.monotonic() - window_s)

    def _follow(self, replicas: Sequence[Address], network: Network) -> None:
        while True:
            with contextlib.suppress(SetupError):  # The command's own reading reports an outage.
                members, _ = read_registry(replicas, network)
                with self._lock:
                    self._members = members
                    self._load.hear(members, time.monotonic())
                    self._load.forget(members, time.monotonic())
            time.sleep(_READ_INTERVAL_S)
