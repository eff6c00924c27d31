"""Every call into NIXL, and the watch over reads that have outlived their pulls.

NIXL cannot cancel a read. Releasing its handle and removing the remote agent both succeed, and the
bytes still arrive. So a read that times out is kept, and polled until NIXL says that it has ended.
"""

import contextlib
import importlib
import os
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from kvrelay.errors import SetupError, first_line
from kvrelay_worker.kv.cache import Cache, Spans
from kvrelay_worker.transports.base import PullError, StillWriting, TransportFailed

MEMORY_TYPES = {"cpu": "DRAM", "cuda": "VRAM"}
# The sleep between two polls of a read. It also lets the engine's thread have the GIL.
POLL_S = 50e-6
# The same for a read that no pull waits for.
_SLOW_POLL_S = 0.02
# The connection has failed, and UCX has dropped its reads. NIXL then forgets the remote agent.
_DISCONNECTED = ("NIXL_ERR_REMOTE_DISCONNECT", "NIXL_ERR_NOT_FOUND")


class _State(Enum):
    """Where a read stands, as far as NIXL tells."""

    RUNNING = auto()
    DONE = auto()
    DISCONNECTED = auto()
    # Any other error. NIXL reports it without waiting for the rest of the read.
    UNKNOWN = auto()


@dataclass(eq=False)
class _StalledRead:
    """A read whose pull has failed, and that may still write."""

    handle: Any
    remote: str
    ended: threading.Event = field(default_factory=threading.Event)


def _configure_ucx() -> None:
    """UCX reads these variables as it is loaded."""
    os.environ.setdefault("UCX_RCACHE_MAX_UNRELEASED", "1024")  # Against a leak.
    # Its module for AWS's adapters loads the host's libnl beside the one in NIXL's wheel, and the
    # process then crashes as it exits. So that module is loaded only where their driver is.
    if not Path("/sys/module/efa").exists():
        os.environ.setdefault("UCX_MODULES", "^efa")


class Agent:
    """NIXL's agent with the cache registered, behind a lock as it takes one call at a time."""

    def __init__(self, cache: Cache, backend: str) -> None:
        _configure_ucx()
        try:
            api = importlib.import_module("nixl")
        except ImportError as error:
            cause = f"the nixl transport needs NIXL ({first_line(error)})"
            raise SetupError(f"{cause}. Install kvrelay with its `nixl` extra") from None
        self._memory_type = MEMORY_TYPES[cache.device_type]
        try:
            config = api.nixl_agent_config(enable_prog_thread=False, backends=[backend])
            self._agent = api.nixl_agent(f"kvrelay-{secrets.token_hex(8)}", config)
            if backend not in self._agent.backends:  # NIXL only logs this.
                raise LookupError(f"it has no backend {backend}, only {self._agent.plugin_list}")
            extents = [(start, size, cache.device_index, "") for start, size in cache.extents()]
            self._registered = self._agent.register_memory(extents, self._memory_type)
        except Exception as error:  # NIXL's errors share no base class.
            raise SetupError(f"NIXL did not start: {first_line(error)}") from None
        self._device = cache.device
        self._this_thread = threading.local()
        self._lock = threading.RLock()
        # How many links and reads need each remote agent.
        self._users: Counter[str] = Counter()
        self._stalled: list[_StalledRead] = []
        self._driver: threading.Thread | None = None
        self._closed = threading.Event()

    def metadata(self) -> bytes:
        return bytes(self._call("get_agent_metadata"))

    def add_remote(self, metadata: bytes) -> str:
        with self._lock:
            name = self._call("add_remote_agent", metadata)
            remote: str = name.decode() if isinstance(name, bytes) else name
            self._users[remote] += 1
            return remote

    def keep_remote(self, remote: str) -> None:
        """Counts one more user of a remote agent that has one. Each calls `remove_remote`."""
        with self._lock:
            self._users[remote] += 1

    def remove_remote(self, remote: str) -> None:
        """Counts one user fewer, and removes the remote agent after the last.

        Once it is removed, NIXL can no longer report on its reads.
        """
        with self._lock, contextlib.suppress(PullError):
            self._users[remote] -= 1
            if not self._users[remote]:
                del self._users[remote]
                self._call("remove_remote_agent", remote)

    def descriptors(self, spans: Spans, device_index: int) -> Any:
        rows = np.column_stack((spans, np.full(len(spans), device_index))).astype(np.uint64)
        return self._call("get_xfer_descs", rows, self._memory_type)

    def read(self, remote: str, theirs: Any, ours: Any, timeout_s: float) -> None:
        """Copies from a remote agent's memory into this one's, and waits for the end.

        Raises PullError, which is a StillWriting unless the read is known to have ended.
        """
        with self._lock:
            # Or a peer that allows reads and never serves them would tie up the whole cache.
            if any(read.remote == remote for read in self._stalled):
                raise TransportFailed("an earlier NIXL read from it has not ended")
            handle = self._call("initialize_xfer", "READ", ours, theirs, remote)
        state, detail = self._poll("transfer", handle)
        deadline = time.monotonic() + timeout_s
        while state is _State.RUNNING and time.monotonic() < deadline:
            time.sleep(POLL_S)
            state, detail = self._poll("check_xfer_state", handle)
        if state in (_State.RUNNING, _State.UNKNOWN):
            cause = "NIXL's read timed out" if state is _State.RUNNING else detail
            raise StillWriting(cause, self._watch(handle, remote).is_set)
        self._call("release_xfer_handle", handle)
        if state is not _State.DONE:
            raise TransportFailed(detail)

    def progress(self) -> None:
        """Does this side's share of the reads in flight. Without RDMA, a source has one too."""
        self._call("get_new_notifs")

    def keep_progressing(self) -> None:
        """Drives the agent slowly from now on, on a thread of its own.

        That never stops, since a source cannot tell when a read that it gave up on has ended.
        """
        with self._lock:
            if self._driver is None:
                self._driver = threading.Thread(
                    target=self._drive, name="kvrelay-nixl", daemon=True
                )
                self._driver.start()

    def close(self) -> None:
        self._closed.set()
        if self._driver:
            self._driver.join()
        with contextlib.suppress(PullError):
            self._call("deregister_memory", self._registered)

    def _watch(self, handle: Any, remote: str) -> threading.Event:
        """Keeps polling a stalled read, and returns the event that is set when it ends."""
        with self._lock:
            self.keep_remote(remote)
            read = _StalledRead(handle, remote)
            self._stalled.append(read)
        self.keep_progressing()
        return read.ended

    def _drive(self) -> None:
        while not self._closed.wait(_SLOW_POLL_S):
            with self._lock, contextlib.suppress(PullError):
                for read in list(self._stalled):
                    state, _ = self._poll("check_xfer_state", read.handle)
                    if state in (_State.DONE, _State.DISCONNECTED):
                        self._stalled.remove(read)
                        read.ended.set()
                        self._call("release_xfer_handle", read.handle)
                        self.remove_remote(read.remote)
                self.progress()

    def _poll(self, name: str, handle: Any) -> tuple[_State, str]:
        """The read's state, and what went wrong if anything did."""
        try:
            answer = self._call(name, handle)
        except PullError as error:
            is_gone = any(code in str(error) for code in _DISCONNECTED)
            return _State.DISCONNECTED if is_gone else _State.UNKNOWN, str(error)
        state = {"PROC": _State.RUNNING, "DONE": _State.DONE}.get(answer, _State.UNKNOWN)
        return state, f"NIXL's {name} returned {answer}"

    def _call(self, name: str, *arguments: Any) -> Any:
        # If a thread with no CUDA device connects two agents, UCX does not use NVLink between them.
        if self._device and not hasattr(self._this_thread, "has_device"):
            self._device.select()
            self._this_thread.has_device = True
        with self._lock:
            try:
                return getattr(self._agent, name)(*arguments)
            except Exception as error:
                raise TransportFailed(f"NIXL's {name} failed: {first_line(error)}") from None
