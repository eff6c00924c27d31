"""Lets a user's other commands find the cluster token of their `kvrelay up`.

`up` listens on an abstract Unix socket for each port by which commands name its fleet. Such a
socket is seen by the same processes as the port, is on no disk, and ends with its process. The
kernel tells each end who the other is, and neither deals with another user.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Iterator

from kvrelay.errors import SetupError
from kvrelay.net.addresses import Address, is_another_machine

_CREDENTIALS = struct.Struct("iII")  # Process, user and group.
_TIMEOUT_S = 5.0


@contextlib.contextmanager
def sharing_token(token: str, port: int) -> Iterator[None]:
    """Gives the token to this user's processes that ask for the fleet at that port."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_name(port))
        except OSError:
            raise SetupError(f"another `kvrelay up` has port {port}") from None
        listener.listen()
        answering = threading.Thread(target=_answer, args=(listener, token))
        answering.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            answering.join()


def find_token(service: Address) -> str | None:
    """The token of the fleet with that registry or gateway, if this user's `up` runs it."""
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
        connection.settimeout(_TIMEOUT_S)
        connection.connect(_name(service.port))
        if _is_own(connection) and not is_another_machine(service):
            return connection.recv(1024).decode()
    return None


def _answer(listener: socket.socket, token: str) -> None:
    with contextlib.suppress(OSError):  # The listener has been shut down.
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                if _is_own(connection):
                    connection.sendall(token.encode())


def _is_own(connection: socket.socket) -> bool:
    """Whether the process at the other end belongs to this user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def _name(port: int) -> str:
    return f"\0kvrelay-up-{port}"
