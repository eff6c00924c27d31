"""A TCP proxy that can damage, cut or hold what a server sends, or part it from its clients."""

import contextlib
import random
import socket
import threading
import weakref

from kvrelay.net.addresses import LOOPBACK

# A worker that listens on LOOPBACK and advertises this host is reached only through meddlers.
MEDDLER_HOST = "127.0.0.2"
# Leaves a read's response frame whole, so that only block bytes are touched.
_FRAME_BYTES = 128
_EVENT_END = b"}\n\n"


class Meddler:
    def __init__(self, port):
        self.connections = 0
        self.holding = threading.Event()
        self._draw = random.Random(0)
        # Set once a damaged bit has been sent on.
        self.damaged = threading.Event()
        # Called with the connection and a size before the server's bytes go on. It may wait.
        self.pace = lambda connection, size_bytes: None
        # If it is a list, it gets all the bytes of both directions.
        self.recording = None
        self._port = port
        self._fault = None
        self._resume = threading.Event()
        self._events_left = None
        self._clients = set()
        # A second flip in one read would be found as the same fault.
        self._damaged_clients = weakref.WeakSet()
        self._flowing = threading.Event()
        self._flowing.set()
        self._listener = socket.create_server((MEDDLER_HOST, port))
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def fault(self, kind):
        """Applies "damage", of one bit, "cut" or "hold" to the next response with blocks."""
        self._resume.clear()
        self.holding.clear()
        self.damaged.clear()
        self._fault = kind
        try:
            yield
        finally:
            self._fault = None
            self._resume.set()

    def cut_after(self, num_events):
        """Cuts the connection that is about to carry one server-sent event more than this."""
        self._events_left = num_events

    def cut_all(self):
        for client in list(self._clients):
            _shut(client)

    @contextlib.contextmanager
    def partition(self):
        """Nothing gets through either way, and no connection is closed."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def close(self):
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._join, args=(client,), daemon=True).start()

    def _join(self, client):
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection((LOOPBACK, self._port)) as server,
        ):
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(
                target=_pump, args=(client, server, self._pass), daemon=True
            )
            self._clients.add(client)
            requests.start()
            _pump(server, client, self._meddle)
            requests.join()
            self._clients.discard(client)

    def _pass(self, sink, data):
        self._flowing.wait(120)
        if self.recording is not None:
            self.recording.append(data)
        sink.sendall(data)

    def _meddle(self, sink, data):
        self.pace(sink, len(data))
        if self._events_left is not None:
            events = data.split(_EVENT_END)
            if len(events) - 1 > self._events_left:
                # One read may hold the last event that is to pass, too.
                sink.sendall(_EVENT_END.join(events[: self._events_left + 1]))
                self._events_left = None
                raise ConnectionAbortedError
            self._events_left -= len(events) - 1
        if self._fault is None or len(data) < 4096 or sink in self._damaged_clients:
            self._pass(sink, data)
            return
        fault, self._fault = self._fault, None
        sink.sendall(data[:_FRAME_BYTES])
        rest = data[_FRAME_BYTES:]
        if fault == "cut":
            raise ConnectionAbortedError
        if fault == "hold":
            self.holding.set()
            self._resume.wait(60)
        if fault == "damage":
            self._damaged_clients.add(sink)
            rest = bytearray(rest)
            rest[self._draw.randrange(len(rest))] ^= 1 << self._draw.randrange(8)
        sink.sendall(rest)
        if fault == "damage":
            self.damaged.set()


def _pump(source, sink, forward):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 15):
            forward(sink, data)
    _shut(source)
    _shut(sink)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
