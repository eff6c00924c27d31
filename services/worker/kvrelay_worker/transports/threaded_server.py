"""A TCP server with one thread for each connection."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable

from kvrelay.net.addresses import Address, listen
from kvrelay_worker.transports.connection import FrameError

log = logging.getLogger(__name__)

# Each connection costs a thread. A connection over this limit is closed, and its pull fails.
_MAX_CONNECTIONS = 4096


class ThreadedServer:
    """Calls `serve` for each connection on a new thread, and then closes the connection."""

    def __init__(self, address: Address, serve: Callable[[socket.socket], None]) -> None:
        self._listener = listen(address)
        self.port: int = self._listener.getsockname()[1]
        self._serve = serve
        self._closed = threading.Event()
        self._threads: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="kvrelay-accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Stops listening, interrupts every connection, and waits for their threads to end."""
        self._closed.set()
        interrupt(self._listener)
        self._acceptor.join()
        self._listener.close()
        for connection, thread in self._threads.copy().items():
            interrupt(connection)
            thread.join()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                # Running out of file descriptors must not end the server.
                if not self._closed.wait(0.1):
                    log.warning("cannot accept a connection: %s", error)
                continue
            if len(self._threads) >= _MAX_CONNECTIONS:
                connection.close()
                continue
            thread = threading.Thread(
                target=self._run, args=(connection,), name="kvrelay-serve", daemon=True
            )
            self._threads[connection] = thread
            thread.start()

    def _run(self, connection: socket.socket) -> None:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._serve(connection)
        except FrameError as error:
            log.warning("closing a connection: %s", error)
        except OSError:
            pass  # The peer has left or stalled, and reports the failure on its side.
        finally:
            del self._threads[connection]
            connection.close()


def interrupt(connection: socket.socket) -> None:
    """Wakes any thread that is blocked on the socket, by shutting it down."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
