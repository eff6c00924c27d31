"""The ways to move blocks between two ranks. Each implements `base.Transport`."""

from collections.abc import Callable

from kvrelay.errors import SetupError
from kvrelay_worker.cache import Cache
from kvrelay_worker.transports.base import RankSettings, Transport
from kvrelay_worker.transports.datadist import DatadistTransport
from kvrelay_worker.transports.tcp import TcpTransport

AUTO = "auto"
TRANSPORTS: dict[str, Callable[[RankSettings], Transport]] = {
    "tcp": TcpTransport,
    "datadist": DatadistTransport,
}


def check_name(name: str) -> None:
    if name != AUTO and name not in TRANSPORTS:
        raise SetupError(
            f"unknown transport {name!r}; choose from {', '.join([AUTO, *TRANSPORTS])}"
        )


def choose(name: str, cache: Cache) -> str:
    check_name(name)
    if name != AUTO:
        return name
    return "datadist" if cache.device_type == "npu" else "tcp"
