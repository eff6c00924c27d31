"""Hosts, ports and listening sockets."""

import contextlib
import errno
import ipaddress
import logging
import socket
from collections.abc import Iterator
from typing import NamedTuple

from kvrelay.errors import SetupError

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
# As for `vllm serve`, the first is every IPv4 address, and the second every address of both kinds.
ANY_IPV4 = "0.0.0.0"
ANY = "::"
_DIAL_TIMEOUT_S = 1.0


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
        return cls(read_host(host), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(text: str) -> list[Address]:
    """Reads addresses that are separated by commas. Raises ValueError."""
    return [Address.parse(part) for part in text.split(",")]


def read_host(text: str) -> str:
    """A host in its usual spelling, without brackets. With no IPv6 here, ANY becomes ANY_IPV4."""
    host = text.strip().strip("[]") or ANY_IPV4
    with contextlib.suppress(ValueError):
        host = str(ipaddress.ip_address(host))
    return ANY_IPV4 if host == ANY and not socket.has_dualstack_ipv6() else host


def is_wildcard(host: str) -> bool:
    return host in (ANY_IPV4, ANY)


def own_host(host: str) -> str:
    """Where this machine reaches a service of its own that listens on `host`."""
    return LOOPBACK if is_wildcard(host) else host


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(address: Address) -> socket.socket:
    """Opens a listening socket, or raises SetupError with the cause."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(
            address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address.host == ANY
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"port {address.port} on {address.host} is already in use") from None
        raise SetupError(f"cannot listen on {address}: {error.strerror}") from None


def nth_port(first: int, offset: int) -> int:
    """The port that is `offset` after `first`. If that is 0, which means any, so is this."""
    return first + offset if first else 0


def reserve_ports(host: str, *ports: int) -> list[int]:
    """Checks that each port is free now, and replaces each 0 with a free one."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(listen(Address(host, p))).getsockname()[1] for p in ports]


@contextlib.contextmanager
def holding_ipv6(address: Address) -> Iterator[None]:
    """Keeps a server that binds ANY_IPV4 in the block off IPv6. gRPC would take both kinds."""
    with contextlib.ExitStack() as stack:
        if address.host == ANY_IPV4:
            with contextlib.suppress(OSError):  # There is no IPv6, or another holds that port.
                holder = stack.enter_context(socket.socket(socket.AF_INET6))
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
                holder.bind((ANY, address.port))
        yield


def check_advertised(host: str, advertised: Address) -> None:
    """Dials the address that peers will be given for a port that is open on `host`.

    Raises SetupError if nothing listens there. With no answer at all it only warns, since peers
    may have a name or a route that this machine lacks.
    """
    try:
        socket.create_connection(advertised, _DIAL_TIMEOUT_S).close()
    except ConnectionRefusedError:
        raise SetupError(
            f"nothing listens at {advertised}, which this worker would advertise, since its --host"
            f" is {host}; change --advertise-host, or listen on every address with --host {ANY}"
        ) from None
    except OSError as error:
        log.warning("cannot reach this worker's own address, %s: %s", advertised, error)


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
        found = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)
        usable = (one for one in found if host == ANY or one[0] == socket.AF_INET)
        family, kind, _, _, target = next(usable, found[0])
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise SetupError(
            f"found no route to {peer} ({error.strerror}); set --advertise-host"
        ) from None
