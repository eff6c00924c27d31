"""Lets the pulls that wait for one peer share a timeout, when that peer has gone silent."""

import contextlib
from collections.abc import Iterator

from kvrelay_worker.transports.base import PeerSilent

# A pull runs inside its turn.
Turn = contextlib.AbstractContextManager[None]


class Line:
    """When a pull finds the peer silent, those already waiting fail untried. Later ones try."""

    def __init__(self, lock: contextlib.AbstractContextManager[object] | None = None) -> None:
        """With a lock, the turns are taken one at a time."""
        self._lock = lock or contextlib.nullcontext()
        self._last_silence: object = None

    def join(self) -> Turn:
        """Entering the turn raises PeerSilent if another pull has met silence since this call."""
        return self._turn(self._last_silence)

    @contextlib.contextmanager
    def _turn(self, known_silence: object) -> Iterator[None]:
        with self._lock:
            if self._last_silence is not known_silence:
                raise PeerSilent("it did not answer the pull ahead of this one")
            try:
                yield
            except PeerSilent:
                self._last_silence = object()
                raise
