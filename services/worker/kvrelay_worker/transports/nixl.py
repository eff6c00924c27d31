"""The `nixl` transport: one-sided reads through NIXL, over RDMA or whatever UCX finds.

NIXL's own progress thread would spin all the time, so it is off. Instead each side drives the
agent only while one of its reads is in flight.
"""

import contextlib
import importlib
import os
import secrets
import select
import socket
import threading
import time
from typing import Any

import numpy as np

from kvrelay.addresses import is_loopback
from kvrelay.errors import SetupError, first_line
from kvrelay.v1 import tcp_pb2 as pb
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Cache, Spans, paired
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import reads
from kvrelay_worker.transports.base import PullError, RankSettings, Registration
from kvrelay_worker.transports.frames import receive_bytes
from kvrelay_worker.transports.grants import Grants

_MEMORY_TYPES = {"cpu": "DRAM", "cuda": "VRAM"}
_MAX_PIECE_BYTES = 1 << 30
# The sleep between two polls of a read. It also lets the engine's thread have the GIL.
_POLL_S = 50e-6


class _Agent:
    """NIXL's agent with the cache registered, behind a lock as it takes one call at a time."""

    def __init__(self, cache: Cache) -> None:
        try:
            api = importlib.import_module("nixl")
        except ImportError as error:
            cause = f"the nixl transport needs NIXL ({first_line(error)})"
            raise SetupError(f"{cause}. Install kvrelay with its `nixl` extra") from None
        self.memory_type = _MEMORY_TYPES[cache.device_type]
        self._lock = threading.Lock()
        try:
            config = api.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
            self._agent = api.nixl_agent(f"kvrelay-{secrets.token_hex(8)}", config)
            extents = [(start, size, cache.device_index, "") for start, size in cache.extents()]
            self.registered = self._agent.register_memory(extents, self.memory_type)
        except Exception as error:  # NIXL's errors share no base class.
            raise SetupError(f"NIXL did not start: {first_line(error)}") from None

    def call(self, name: str, *arguments: Any) -> Any:
        with self._lock:
            try:
                return getattr(self._agent, name)(*arguments)
            except Exception as error:
                raise PullError(f"NIXL's {name} failed: {first_line(error)}") from None

    def descriptors(self, spans: Spans, device_index: int) -> Any:
        rows = np.column_stack((spans, np.full(len(spans), device_index))).astype(np.uint64)
        return self.call("get_xfer_descs", rows, self.memory_type)


class NixlTransport(reads.ReadTransport):
    name = "nixl"
    _agent: _Agent | None = None

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        if cache.device_type not in _MEMORY_TYPES:
            raise SetupError(f"the nixl transport cannot move KV in {cache.device_type} memory")
        if is_loopback(self._settings.host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        self._agent = _Agent(cache)
        return super().register(cache, grants)

    def connect(self, peer: DataEndpoint) -> reads.ReadLink:
        assert self._agent
        return _Link(peer, self._cache, self._settings, self._agent)

    def close(self) -> None:
        super().close()
        if agent := self._agent:
            self._agent = None
            with contextlib.suppress(PullError):
                agent.call("deregister_memory", agent.registered)

    def _answer(self, read: reads.Read) -> None:
        assert self._agent
        connection, response = read.connection, read.response
        if read.request.wants_metadata:
            response.nixl_metadata = self._agent.call("get_agent_metadata")
        response.device_index = self._cache.device_index
        reads.send_addresses(read, self._cache)
        # Without RDMA hardware, UCX needs the source to take part in a read.
        done, deadline = select.poll(), time.monotonic() + self._settings.pull_timeout_s
        done.register(connection, select.POLLIN)
        while not done.poll(0):
            if time.monotonic() > deadline:
                raise TimeoutError
            self._agent.call("get_new_notifs")
            time.sleep(_POLL_S)
        receive_bytes(connection, 1)


class _Link(reads.ReadLink):
    def __init__(
        self, peer: DataEndpoint, cache: Cache, settings: RankSettings, agent: _Agent
    ) -> None:
        super().__init__(peer, cache, settings)
        self._agent = agent
        self._remote: str | None = None
        self._wants_metadata = True
        # One pull at a time, so that a failed pull cannot drop the remote agent during another.
        self._lock = threading.Lock()

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        with self._lock:
            try:
                super().pull_blocks(handoff_id, secret, plan)
            except PullError:
                self._drop_remote()
                raise

    def close(self) -> None:
        super().close()
        self._drop_remote()

    def _take(self, connection: socket.socket, response: pb.ReadResponse, plan: Plan) -> None:
        agent, ours = self._agent, self._destination(plan)
        theirs, ours = paired(reads.receive_addresses(connection, response), ours, _MAX_PIECE_BYTES)
        if self._remote is None:
            self._remote = agent.call("add_remote_agent", response.nixl_metadata)
            self._wants_metadata = False
        local = agent.descriptors(ours, self._cache.device_index)
        remote = agent.descriptors(theirs, response.device_index)
        handle = agent.call("initialize_xfer", "READ", local, remote, self._remote)
        try:
            state, deadline = agent.call("transfer", handle), time.monotonic() + self._timeout_s
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                state = agent.call("check_xfer_state", handle)
        finally:
            agent.call("release_xfer_handle", handle)
        if state != "DONE":
            raise PullError(
                f"NIXL's read from {self._peer} {'timed out' if state == 'PROC' else 'failed'}"
            )
        reads.say_done(connection)

    def _drop_remote(self) -> None:
        """Closes NIXL's endpoints to the source."""
        remote, self._remote, self._wants_metadata = self._remote, None, True
        if remote is not None:
            with contextlib.suppress(PullError):
                self._agent.call("remove_remote_agent", remote)
