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
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from kvrelay.errors import SetupError, first_line
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports.base import PullError, StillWriting, TransportFailed
from kvrelay_worker.transports.descriptors import Numbering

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


_ENDED = _State.DONE, _State.DISCONNECTED


@dataclass
class _Remote:
    """What is kept for a remote agent."""

    # How many links and reads need it.
    users: int = 0
    # NIXL's prepared lists of pieces: this cache's, and the remote one's.
    lists: dict[Numbering, tuple[Any, Any]] = field(default_factory=dict)
    # When a batch from it last ended. Its reads queue behind each other, so any counts for all.
    progressed_s: float = 0


@dataclass(eq=False)
class _StalledRead:
    """A read whose pull has failed, and that may still write."""

    handles: list[Any]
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
        self._remotes: dict[str, _Remote] = defaultdict(_Remote)
        self._stalled: list[_StalledRead] = []
        self._driver: threading.Thread | None = None
        self._closed = threading.Event()

    def metadata(self) -> bytes:
        return bytes(self._call("get_agent_metadata"))

    def add_remote(self, metadata: bytes) -> str:
        with self._lock:
            name = self._call("add_remote_agent", metadata)
            remote: str = name.decode() if isinstance(name, bytes) else name
            self._remotes[remote].users += 1
            return remote

    def keep_remote(self, remote: str) -> None:
        """Counts one more user of a remote agent that has one. Each calls `remove_remote`."""
        with self._lock:
            self._remotes[remote].users += 1

    def remove_remote(self, remote: str) -> None:
        """Counts one user fewer, and removes the remote agent after the last.

        Once it is removed, NIXL can no longer report on its reads.
        """
        with self._lock, contextlib.suppress(PullError):
            self._remotes[remote].users -= 1
            if not self._remotes[remote].users:
                for lists in self._remotes.pop(remote).lists.values():
                    for prepared in lists:
                        self._call("release_dlist_handle", prepared)
                self._call("remove_remote_agent", remote)

    def prepare(self, remote: str, numbering: Numbering, plan: Plan) -> Iterator[Any]:
        """NIXL's handle for each batch of a read. The caller must `keep_remote` meanwhile."""
        with self._lock:
            lists = self._remotes[remote].lists
            if numbering not in lists:
                lists[numbering] = (
                    self._call("prep_xfer_dlist", "", numbering.ours.rows, self._memory_type),
                    self._call("prep_xfer_dlist", remote, numbering.theirs.rows, self._memory_type),
                )
            our_list, their_list = lists[numbering]
        for ours, theirs in numbering.batches(plan):
            yield self._call("make_prepped_xfer", "READ", our_list, ours, their_list, theirs)

    def read(
        self, remote: str, batches: Iterable[Any], timeout_s: float, keep_alive: Callable[[], None]
    ) -> None:
        """Runs the batches, until all have ended or none has for `timeout_s`.

        Raises PullError, which is a StillWriting unless the read is known to have ended.
        """
        with self._lock:
            # Or a peer that allows reads and never serves them would tie up the whole cache.
            if any(read.remote == remote for read in self._stalled):
                raise TransportFailed("an earlier NIXL read from it has not ended")
        running: deque[Any] = deque()
        try:
            self._run(self._remotes[remote], iter(batches), running, timeout_s, keep_alive)
        except Exception as error:
            if unended := [handle for handle in running if not self._release_if_ended(handle)]:
                raise StillWriting(str(error), self._watch(unended, remote).is_set) from None
            raise

    def _run(
        self,
        remote: _Remote,
        batches: Iterator[Any],
        running: deque[Any],
        timeout_s: float,
        keep_alive: Callable[[], None],
    ) -> None:
        """Starts every batch before it waits for any, so that the wire never waits for the GIL."""
        began_s = time.monotonic()
        told_s = began_s
        while (handle := next(batches, None)) or running:
            if handle:
                running.append(handle)
                state, detail = self._poll("transfer", handle)
            else:
                handle = running[0]
                state, detail = self._poll("check_xfer_state", handle)
                if state is _State.RUNNING:
                    if time.monotonic() - max(began_s, remote.progressed_s) > timeout_s:
                        raise TransportFailed("NIXL's read timed out")
                    time.sleep(POLL_S)
            if state in _ENDED:
                running.remove(handle)
                self._call("release_xfer_handle", handle)
                remote.progressed_s = time.monotonic()
            if state in (_State.DISCONNECTED, _State.UNKNOWN):
                raise TransportFailed(detail)
            if remote.progressed_s - told_s > min(1, timeout_s / 4):
                told_s = remote.progressed_s
                keep_alive()

    def _release_if_ended(self, handle: Any) -> bool:
        state, _ = self._poll("check_xfer_state", handle)
        if state in _ENDED:
            with contextlib.suppress(PullError):
                self._call("release_xfer_handle", handle)
        return state in _ENDED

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

    def _watch(self, handles: list[Any], remote: str) -> threading.Event:
        """Keeps polling a stalled read, and returns the event that is set when it ends."""
        with self._lock:
            self.keep_remote(remote)
            read = _StalledRead(handles, remote)
            self._stalled.append(read)
        self.keep_progressing()
        return read.ended

    def _drive(self) -> None:
        while not self._closed.wait(_SLOW_POLL_S):
            with self._lock, contextlib.suppress(PullError):
                for read in list(self._stalled):
                    read.handles = [h for h in read.handles if not self._release_if_ended(h)]
                    if not read.handles:
                        self._stalled.remove(read)
                        read.ended.set()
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
