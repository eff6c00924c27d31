"""The `local` transport: the kernel copies once, from one process's cache to the other's."""

import errno
import os
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import DataEndpoint
from kvrelay_worker.kv.cache import Cache
from kvrelay_worker.kv.plan import Plan
from kvrelay_worker.transports import reads
from kvrelay_worker.transports.base import Registration, Unusable
from kvrelay_worker.transports.grants import Grants
from kvrelay_worker.transports.process_memory import read_process, use_huge_pages

_FORBIDDEN = (
    "the system does not let this process read that one's memory; it takes the same user, and"
    " kernel.yama.ptrace_scope=0 or CAP_SYS_PTRACE"
)


def _pid_space() -> str:
    """An id that is equal for two processes that see each other's pids."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id}/{Path('/proc/self/ns/pid').stat().st_ino}"


class LocalTransport(reads.ReadTransport):
    """Serves a read by sending the blocks' addresses, and waiting until the reader is done."""

    name = "local"

    def register(self, cache: Cache, grants: Grants | None) -> Registration:
        if cache.device_type != "cpu":
            raise SetupError(f"the local transport cannot move KV in {cache.device_type} memory")
        try:
            self._pid_space = _pid_space()
        except OSError as error:
            raise SetupError(f"cannot tell which processes are on this machine: {error}") from None
        for extent in cache.extents():
            use_huge_pages(*extent)
        registration = super().register(cache, grants)
        if registration.endpoint:
            registration.endpoint.pid_space = self._pid_space
        return registration

    def connect(self, peer: DataEndpoint) -> reads.ReadLink:
        kind = _Link if peer.pid_space == self._pid_space else _NoLink
        return kind(peer, self._cache, self._settings)

    def _answer(self, read: reads.Read) -> None:
        read.response.pid = os.getpid()
        reads.send_addresses(read, self._cache)
        read.connection.receive(1)


class _Link(reads.ReadLink):
    """Copies from the source's addresses with process_vm_readv."""

    def _take(self, read: reads.Allowed, plan: Plan) -> None:
        connection = read.connection
        response = read.response
        source = reads.receive_addresses(connection, response)
        try:
            read_process(response.pid, source, self._cache.spans(plan.destination, plan.share))
        except OSError as error:
            if error.errno in (errno.EPERM, errno.EACCES, errno.ENOSYS):
                raise Unusable(_FORBIDDEN) from None
            raise
        reads.say_done(connection)


class _NoLink(reads.ReadLink):
    """Stands for a peer whose memory this process cannot see. Every pull fails."""

    def pull_blocks(self, handoff_id: str, secret: bytes, plan: Plan) -> None:
        raise Unusable("it is on another machine, or in another container")
