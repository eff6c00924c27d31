"""The ways to move blocks between two ranks. Each implements `base.Transport`."""

from collections.abc import Callable

from kvrelay.errors import SetupError
from kvrelay_worker.transports.base import Listen, Transport
from kvrelay_worker.transports.tcp import TcpTransport

AUTO = "auto"
TRANSPORTS: dict[str, Callable[[Listen], Transport]] = {"tcp": TcpTransport}


def check_name(name: str) -> None:
    if name != AUTO and name not in TRANSPORTS:
        raise SetupError(
            f"unknown transport {name!r}; choose from {', '.join([AUTO, *TRANSPORTS])}"
        )


def choose(name: str) -> str:
    check_name(name)
    return "tcp" if name == AUTO else name
