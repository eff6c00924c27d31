"""The `nixl` transport: one-sided reads through NIXL, over RDMA or whatever its backend finds.

NIXL's own progress thread would spin all the time, so it is off. Instead each side drives the
agent while one of its reads is in flight, and slowly once a read has been left unfinished.
"""

import contextlib
import functools
import os
import select
import threading
import time
from collections.abc import Iterator

from kvrelay.errors import SetupError
from kvrelay.net.addresses import is_loopback
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.kv.share import Share
from kvrelay_worker.transports import reads
from kvrelay_worker.transports.base import PullError, RankSettings, Registration
from kvrelay_worker.transports.connection import Connection
from kvrelay_worker.transports.descriptors import Numbering, pages_of
from kvrelay_worker.transports.grants import Grants
from kvrelay_worker.transports.nixl_agent import MEMORY_TYPES, POLL_S, Agent
from kvrelay_worker.transports.pull_queue import PullQueue

_STILL_READING = b"\0"
# Enough to keep the wire busy between reads. Each polls, which takes the GIL from the engine.
_PULLS_AT_ONCE = 4


class NixlTransport(reads.ReadTransport):
    """Serves a read by saying where its blocks lie, and driving NIXL until it is done."""

    name = "nixl"
    _agent: Agent | None = None

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        if cache.device_type not in MEMORY_TYPES:
            raise SetupError(f"the nixl transport cannot move KV in {cache.device_type} memory")
        if is_loopback(self._settings.host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        if not self._settings.is_named:
            # UCX would fall back on plain TCP, which is slower than `tcp`, and serves the cache to
            # whoever reaches its port. With no RDMA, it then needs shared memory to set up NVLink,
            # and uses that only if it may watch for a peer's death there.
            os.environ.setdefault("UCX_TLS", "^tcp")
            os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
        if backend := self._settings.backend:
            self.name = f"nixl:{backend}"  # So that only workers with one backend share it.
        self._agent = Agent(cache, backend or "UCX")
        return super().register(cache, grants)

    def connect(self, peer: DataEndpoint) -> reads.ReadLink:
        assert self._agent
        return _Link(peer, self._cache, self._settings, self._agent)

    def close(self) -> None:
        super().close()
        if agent := self._agent:
            self._agent = None
            agent.close()

    def _answer(self, read: reads.Read) -> None:
        assert self._agent
        if read.request.wants_metadata:
            read.response.nixl_metadata = self._agent.metadata()
            read.response.device_index = self._cache.device_index
            read.response.pages.extend(pages_of(self._cache, read.share))
        read.connection.send_frame(read.response)
        try:
            self._take_part(self._agent, read.connection)
        except OSError:
            # The reader keeps its blocks out of use until the read ends, which may need this side.
            self._agent.keep_progressing()
            raise

    def _take_part(self, agent: Agent, connection: Connection) -> None:
        """Drives this side's agent until the reader says that it is done."""
        news = select.poll()
        news.register(connection.socket, select.POLLIN)
        while True:
            deadline = time.monotonic() + self._settings.pull_timeout_s
            while not news.poll(0):
                if time.monotonic() > deadline:
                    raise TimeoutError
                agent.progress()
                time.sleep(POLL_S)
            if connection.receive(1) == reads.DONE:
                return


class _Link(reads.ReadLink):
    """Reads from the source's addresses through NIXL."""

    def __init__(
        self, peer: DataEndpoint, cache: Cache, settings: RankSettings, agent: Agent
    ) -> None:
        super().__init__(peer, cache, settings)
        self._agent = agent
        self._remote: str | None = None
        self._metadata = b""
        self._numberings: dict[Share, Numbering] = {}
        self._remote_lock = threading.Lock()
        self._queue = PullQueue(threading.Semaphore(_PULLS_AT_ONCE))

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        with self._queue.enqueue():
            try:
                super().pull_blocks(handoff_id, secret, plan)
            except PullError:
                self._drop_remote()
                raise

    def close(self) -> None:
        super().close()
        self._drop_remote()

    def _wants_metadata(self, plan: Plan) -> bool:
        return self._remote is None or plan.share not in self._numberings

    def _take(self, read: reads.Allowed, plan: Plan) -> None:
        response = read.response
        if not (numbering := self._numberings.get(plan.share)):
            numbering = Numbering(self._cache, plan.share, response.pages, response.device_index)
            self._numberings[plan.share] = numbering
        keep_alive = functools.partial(read.connection.send, _STILL_READING)
        with self._using_remote(response.nixl_metadata) as name:
            batches = self._agent.prepare(name, numbering, plan)
            self._agent.read(name, batches, self._timeout_s, keep_alive)
        reads.say_done(read.connection)

    @contextlib.contextmanager
    def _using_remote(self, metadata: bytes) -> Iterator[str]:
        """Keeps the remote agent for one read, even if another pull fails and drops it."""
        with self._remote_lock:
            # It may have been dropped since this pull asked for no metadata.
            self._metadata = metadata or self._metadata
            if self._remote is None:
                self._remote = self._agent.add_remote(self._metadata)
            remote = self._remote
            self._agent.keep_remote(remote)
        try:
            yield remote
        finally:
            self._agent.remove_remote(remote)

    def _drop_remote(self) -> None:
        """Makes a later pull connect afresh. It does not stop a read that is in flight."""
        with self._remote_lock:
            remote = self._remote
            self._remote = None
        if remote is not None:
            self._agent.remove_remote(remote)
