"""The threads that run a rank's pulls. Each peer has its own, so that none delays another."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from kvrelay_worker.transports.base import PullError
from kvrelay_worker.transports.pull_queue import PullQueue, QueuedPull

# More pulls than this wait their turn. Each holds blocks, so the cache's size bounds the queue.
_THREADS_PER_PEER = 8
_MAX_PEERS = 128
_IDLE_S = 60.0


@dataclass
class _Pool:
    """One peer's threads, each started when it is first needed."""

    threads: ThreadPoolExecutor
    queue: PullQueue = field(default_factory=PullQueue)
    unfinished: set[Future[None]] = field(default_factory=set)
    used_at: float = 0


class PullThreads:
    """A thread pool for each peer. Only one thread may call the methods."""

    def __init__(self, idle_s: float = _IDLE_S, max_peers: int = _MAX_PEERS) -> None:
        self._idle_s = idle_s
        self._max_peers = max_peers
        self._pools: dict[str, _Pool] = {}

    def submit(self, peer: str, pull: Callable[[QueuedPull], None]) -> Future[None]:
        """Queues a pull on its peer's pool. Raises PullError if too many other peers are busy."""
        pool = self._pools.get(peer) or self._add(peer)
        future = pool.threads.submit(pull, pool.queue.enqueue())
        pool.used_at = time.monotonic()
        pool.unfinished.add(future)
        future.add_done_callback(pool.unfinished.discard)
        return future

    def close(self) -> None:
        """Drops the pulls that have not started, and waits for the others."""
        for wait in False, True:
            for pool in self._pools.values():
                pool.threads.shutdown(wait, cancel_futures=True)

    def _add(self, peer: str) -> _Pool:
        for other, pool in list(self._pools.items()):
            is_stale = time.monotonic() - pool.used_at >= self._idle_s
            if not pool.unfinished and (is_stale or len(self._pools) >= self._max_peers):
                self._pools.pop(other).threads.shutdown(wait=False)
        if len(self._pools) >= self._max_peers:
            raise PullError(f"pulls from {self._max_peers} other workers are under way")
        self._pools[peer] = _Pool(ThreadPoolExecutor(_THREADS_PER_PEER, "kvrelay-pull"))
        return self._pools[peer]
