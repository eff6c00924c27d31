"""Which blocks a rank may serve, and to whom."""

import contextlib
import hmac
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvrelay_worker.kv.cache import Blocks


class Refused(Exception):
    """The source does not allow the read."""


@dataclass(frozen=True)
class Grant:
    """Permission to read one handoff's blocks, for any reader that shows the handoff's secret."""

    handoff_id: str
    secret: bytes = field(repr=False)
    blocks: Blocks

    def covers(self, secret: bytes, blocks: Blocks, parts: int) -> bool:
        """Whether this grant allows the read. In `blocks`, each block is cut into `parts` ids."""
        return (
            hmac.compare_digest(self.secret, secret)
            and len(blocks) == len(self.blocks)
            # Without repeats, a read is never larger than the handoff.
            and all(len(set(wanted)) == len(wanted) for wanted in blocks)
            and all(
                {n // parts for n in wanted} <= set(own)
                for wanted, own in zip(blocks, self.blocks, strict=True)
            )
        )


class Grants:
    """A rank's grants, and the reads in flight under them. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._grants: dict[str, Grant] = {}
        self._reads: dict[str, list[Callable[[], None]]] = {}

    def grant(self, grant: Grant) -> None:
        with self._lock:
            self._grants[grant.handoff_id] = grant

    def revoke(self, handoff_id: str) -> None:
        """Refuses new reads of the handoff; those in flight go on. Safe to call twice."""
        with self._lock:
            self._grants.pop(handoff_id, None)

    def interrupt_reads(self, handoff_id: str) -> None:
        with self._lock:
            for interrupt in self._reads.get(handoff_id, ()):
                interrupt()

    def is_being_read(self, handoff_id: str) -> bool:
        with self._lock:
            return handoff_id in self._reads

    @contextlib.contextmanager
    def reading(
        self,
        handoff_id: str,
        secret: bytes,
        blocks: Blocks,
        parts: int,
        interrupt: Callable[[], None],
    ) -> Iterator[None]:
        """Keeps the blocks from being freed during a read. Raises Refused without a grant."""
        with self._lock:
            grant = self._grants.get(handoff_id)
            if grant is None or not grant.covers(secret, blocks, parts):
                raise Refused
            self._reads.setdefault(handoff_id, []).append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._reads[handoff_id].remove(interrupt)
                if not self._reads[handoff_id]:
                    del self._reads[handoff_id]
