"""Lets the pulls that wait for one peer share a timeout, when that peer has gone silent."""

import contextlib
from collections.abc import Iterator

from kvrelay_worker.transports.base import PeerSilent

# A pull's place in the queue. The pull runs inside this context.
QueuedPull = contextlib.AbstractContextManager[None]


class PullQueue:
    """The pulls that wait for one peer.

    When one finds the peer silent, those already waiting fail at once, and do not each wait out a
    timeout. Pulls that are queued later try again.
    """

    def __init__(self, lock: contextlib.AbstractContextManager[object] | None = None) -> None:
        """`lock` limits how many pulls run at once. Without one, there is no limit."""
        self._lock = lock or contextlib.nullcontext()
        self._last_silence: object = None

    def enqueue(self) -> QueuedPull:
        """Queues a pull, and returns the context to run it in.

        Entering that raises PeerSilent if another pull has found the peer silent since this call.
        """
        return self._run(self._last_silence)

    @contextlib.contextmanager
    def _run(self, known_silence: object) -> Iterator[None]:
        with self._lock:
            if self._last_silence is not known_silence:
                raise PeerSilent("it did not answer the pull ahead of this one")
            try:
                yield
            except PeerSilent:
                self._last_silence = object()
                raise
