"""Which blocks a rank may serve, to whom, and when the device has written them."""

import contextlib
import hmac
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from kvrelay_worker.kv.cache import Blocks, Fence, no_wait


class Refused(Exception):
    """The source does not allow the read."""


@dataclass(frozen=True)
class Grant:
    """Permission to read one handoff's blocks, for any reader that shows the handoff's secret."""

    handoff_id: str
    secret: bytes = field(repr=False)
    blocks: Blocks
    # The step that brings the grant writes to the blocks. If not, only earlier steps did.
    is_being_written: bool = False


@dataclass
class _Granted:
    grant: Grant
    # For the last step that wrote to any of the blocks.
    fence: Fence
    # By group and id: the blocks that an earlier step completed, with that step's fence.
    settled: dict[tuple[int, int], Fence]

    def fences(self, secret: bytes, blocks: Blocks, parts: Mapping[int, int]) -> set[Fence]:
        """What a read of the groups in `parts` must wait for. Raises Refused."""
        grant = self.grant
        if not hmac.compare_digest(grant.secret, secret) or len(blocks) != len(grant.blocks):
            raise Refused
        fences = set()
        for group, count in parts.items():
            wanted = {part // count for part in blocks[group]}
            # Without repeats, a read is never larger than the handoff.
            has_repeats = len(set(blocks[group])) < len(blocks[group])
            if has_repeats or not wanted.issubset(grant.blocks[group]):
                raise Refused
            fences |= {self.settled.get((group, block), self.fence) for block in wanted}
        return fences


class Grants:
    """A rank's grants, and the reads in flight under them. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._grants: dict[str, _Granted] = {}
        self._reads: dict[str, list[Callable[[], None]]] = {}

    def grant(self, grant: Grant, fence: Fence = no_wait) -> None:
        with self._lock:
            earlier = self._grants.get(grant.handoff_id)
            settled = earlier.settled if earlier else {}
            self._grants[grant.handoff_id] = _Granted(grant, fence, settled)

    def settle(self, handoff_id: str, blocks: Blocks) -> None:
        """Notes that no later step writes to these blocks, so that their reads wait for none."""
        with self._lock:
            if granted := self._grants.get(handoff_id):
                for group, ids in enumerate(blocks):
                    for block in ids:
                        granted.settled.setdefault((group, block), granted.fence)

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
        parts: Mapping[int, int],
        interrupt: Callable[[], None],
    ) -> Iterator[None]:
        """Waits for the blocks, and keeps them from being freed during a read. Raises Refused.

        `parts` says, for each group that is read, into how many ids a block is cut.
        """
        with self._lock:
            if not (granted := self._grants.get(handoff_id)):
                raise Refused
            fences = granted.fences(secret, blocks, parts)
            self._reads.setdefault(handoff_id, []).append(interrupt)
        try:
            for wait in fences:
                wait()
            yield
        finally:
            with self._lock:
                self._reads[handoff_id].remove(interrupt)
                if not self._reads[handoff_id]:
                    del self._reads[handoff_id]
