"""The ways to move blocks between two ranks. Each implements `base.Transport`."""

import contextlib
import importlib.util
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvrelay.errors import SetupError
from kvrelay.net.network import Network
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.ascend.devices import needs_hixl
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import RankSettings, Registration, Transport
from kvrelay_worker.transports.checker import Checker, wanted_coverage
from kvrelay_worker.transports.datadist import DatadistTransport
from kvrelay_worker.transports.datadist.transport import HIXL_TRANSPORT
from kvrelay_worker.transports.grants import Grants
from kvrelay_worker.transports.local import LocalTransport
from kvrelay_worker.transports.nixl import NixlTransport
from kvrelay_worker.transports.reads import ReadServer
from kvrelay_worker.transports.tcp import TcpTransport

log = logging.getLogger(__name__)

AUTO = "auto"
# llm_datadist occupies the data port. If that port is fixed, the ReadServer is this far above.
_CHECK_PORT_OFFSET = 200
TRANSPORTS: dict[str, Callable[[RankSettings, ReadServer], Transport]] = {
    "tcp": TcpTransport,
    "local": LocalTransport,
    "nixl": NixlTransport,
    "datadist": DatadistTransport,
}


def check_name(setting: str) -> None:
    """Raises SetupError unless --transport is `auto`, or lists known transports once each."""
    names = setting.split(",")
    known = "|".join([*TRANSPORTS, r"nixl:\w+", HIXL_TRANSPORT])
    if setting != AUTO and len({n for n in names if re.fullmatch(known, n)}) < len(names):
        raise SetupError(
            f"unknown transport {setting!r}; choose from {', '.join([AUTO, *TRANSPORTS])},"
            f" {HIXL_TRANSPORT} or nixl:BACKEND, or list several as in nixl,tcp"
        )


def choose(setting: str, cache: Cache, network: Network) -> list[str]:
    """The transports to offer, best first. `tcp` follows those that may fail for a peer."""
    check_name(setting)
    if setting == "local" or (setting == AUTO and cache.device_type == "cpu"):
        return ["local", "tcp"]
    if setting != AUTO:
        return setting.split(",")
    if network.ca:  # The operator has asked for TLS, and a device's own links do not encrypt.
        return ["tcp"]
    if cache.device_type == "npu":
        return [HIXL_TRANSPORT if needs_hixl() else "datadist", "tcp"]
    has_nixl = cache.device_type == "cuda" and importlib.util.find_spec("nixl")
    return ["nixl", "tcp"] if has_nixl else ["tcp"]


class Transports:
    """A rank's started transports. Any that fails to start is skipped, but the last must start."""

    def __init__(
        self, names: Sequence[str], settings: RankSettings, cache: Cache, grants: Grants | None
    ) -> None:
        self.by_name: dict[str, Transport] = {}
        self.registrations: dict[str, Registration] = {}
        self._settings = settings
        self._cache = cache
        # The operator has named none, so each peer gets whichever proves fastest.
        self.are_automatic = not settings.is_named
        offset = (
            _CHECK_PORT_OFFSET if settings.port and {"datadist", HIXL_TRANSPORT} & {*names} else 0
        )
        reads = ReadServer(replace(settings, port=settings.port + offset))
        with contextlib.ExitStack() as stack:
            stack.callback(reads.close)
            for name in names:
                kind, _, backend = name.partition(":")
                transport = TRANSPORTS[kind](replace(settings, backend=backend), reads)
                stack.callback(transport.close)
                try:
                    self.registrations[name] = transport.register(cache, grants)
                except SetupError as error:
                    if name == names[-1]:
                        raise
                    log.warning("not using the %s transport: %s", name, error)
                else:
                    self.by_name[name] = transport
            for name, registration in self.registrations.items():
                if registration.endpoint and grants:
                    registration.endpoint.check_address = reads.listen(cache, grants)
                    registration.endpoint.coverage = wanted_coverage(settings.verify, name, cache)
            self.close = stack.pop_all().close

    def size_bytes(self, plan: Plan) -> int:
        return self._cache.size_bytes(plan.destination, plan.share)

    def checker(self, peer: DataEndpoint) -> Checker:
        return Checker(peer, self._cache, self._settings)
