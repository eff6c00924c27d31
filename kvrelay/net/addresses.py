"""Hosts, ports and listening sockets."""

import contextlib
import errno
import ipaddress
import socket
from typing import NamedTuple

from kvrelay.errors import SetupError

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Reads "host:port" or "[ipv6]:port". Raises ValueError."""
        host, _, port = text.strip().rpartition(":")
        bracketed = host.startswith("[") and host.endswith("]")
        if not host or "/" in host or (":" in host and not bracketed) or not port.isdecimal():
            raise ValueError(f"{text!r} is not HOST:PORT")
        if int(port) > 65535:
            raise ValueError(f"{text!r} has a port above 65535")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(text: str) -> list[Address]:
    """Reads addresses that are separated by commas. Raises ValueError."""
    return [Address.parse(part) for part in text.split(",")]


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(address: Address) -> socket.socket:
    """Opens a listening socket, or raises SetupError with the cause."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {address.port} on {address.host} is already in use") from None
        raise SetupError(f"cannot listen on {address}: {error.strerror}") from None


def reserve_ports(host: str, *ports: int) -> list[int]:
    """Checks that each port is free now, and replaces each 0 with a free one."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(listen(Address(host, p))).getsockname()[1] for p in ports]


def is_another_machine(peer: Address) -> bool:
    """Whether `peer` is on another machine. False if its name does not resolve. Sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM):
            with socket.socket(family, kind) as probe, contextlib.suppress(OSError):
                probe.bind((target[0], 0))
                return False
        return True
    return False


def host_to_advertise(host: str, peer: Address) -> str:
    """`host`, or for a wildcard this machine's address on the route to `peer`. Sends nothing."""
    if not is_wildcard(host):
        return host
    try:
        family, kind, _, _, target = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SetupError(
            f"found no route to {peer} ({error.strerror}); set --advertise-host"
        ) from None
