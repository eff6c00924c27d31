"""Gives loans, on the scheduler's thread: handoffs of blocks that the prefix cache holds."""

import functools

from vllm.v1.request import Request

from kvrelay.v1.control_pb2 import PinRequest
from kvrelay.v1.fleet_pb2 import Handoff, Worker
from kvrelay_worker.engine.pins import new_pin
from kvrelay_worker.engine.prefix_cache import PrefixCache
from kvrelay_worker.engine.receipts import Receipts
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.owner import Pin, State
from kvrelay_worker.handoff.publisher import Publisher
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.vllm_groups import Group


class Loans:
    """Pins cached prefixes for peers, and marks spare copies to be evicted first."""

    def __init__(
        self,
        worker: Worker,
        mailbox: Mailbox,
        publisher: Publisher,
        receipts: Receipts,
        cache: PrefixCache,
        groups: list[Group],
    ) -> None:
        self._worker = worker
        self._mailbox = mailbox
        self._cache = cache
        self._groups = groups
        self._owner = publisher.owner
        self._record = publisher.record
        self._receipts = receipts

    def lend(self, request: Request, asked: PinRequest) -> Pin | None:
        """Pins the cached prefix of a request that asks for a loan, if that is long enough.

        Such a request is aborted as it arrives, so it waits for no step and computes nothing. It
        has no blocks of its own. But vLLM keeps it, and keeps stepping, until its pin ends.
        """
        handoff_id = asked.handoff_id
        pin = None
        blocks, num_tokens = self._cache.hold(handoff_id, request, asked.min_cached_tokens)
        if num_tokens:
            self._owner.expect(new_pin(self._worker, request, asked, num_tokens))
            self._owner.grant(request.request_id, blocks, is_being_written=False)
            pin = self._owner.finish(request.request_id, blocks)
        if pin:
            # The ranks hear of the grant only with the next step.
            announce = functools.partial(self._mailbox.send, self._record(pin))
            self._receipts.after_next_step(announce)
        else:
            self._cache.release(handoff_id)
            self._mailbox.send(Handoff(id=handoff_id))
        return pin

    def freed(self, pin: Pin) -> None:
        """Cleans up after any pin, loan or not. If it was pulled, its blocks may now be spare."""
        self._cache.release(pin.handoff_id)
        if pin.state is State.PULLED and pin.spare_from is not None:
            self.note_spare(pin.blocks, pin.spare_from)

    def note_spare(self, blocks: Blocks, from_token: int) -> None:
        """Marks the blocks from `from_token` on as a spare copy: a peer has them, and can lend."""
        for group, table in zip(self._groups, blocks, strict=True):
            first_block = -(-from_token // group.block_size)  # Rounded up.
            self._cache.note_spare(table[first_block:])
