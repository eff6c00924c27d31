"""Gives loans, on the scheduler's thread: handoffs of blocks that the prefix cache holds."""

import functools

from vllm.v1.request import Request

from kvrelay.v1.fleet_pb2 import Handoff, Worker
from kvrelay_worker.engine.pins import new_pin
from kvrelay_worker.engine.prefix_cache import PrefixCache
from kvrelay_worker.engine.receipts import Receipts
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.owner import Pin, State
from kvrelay_worker.handoff.publisher import Publisher
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.transfer_params import PinRequest
from kvrelay_worker.vllm_groups import Group


class Loans:
    def __init__(
        self,
        worker: Worker,
        mode: Mode,
        publisher: Publisher,
        receipts: Receipts,
        cache: PrefixCache,
        groups: list[Group],
    ) -> None:
        self._worker, self._mode, self._cache, self._groups = worker, mode, cache, groups
        self._owner, self._record = publisher.owner, publisher.record
        self._receipts = receipts

    def lend(self, request: Request) -> Pin | None:
        """Takes any request that has ended, and pins if it asks for a loan that can be given.

        Such a request is aborted as it arrives, so it waits for no step and computes nothing. It
        has no blocks of its own. But vLLM keeps it, and keeps stepping, until its pin ends.
        """
        params = request.kv_transfer_params
        asked = self._mode.read_request(params, False) if request.abort_immediately else None
        if not (isinstance(asked, PinRequest) and asked.min_cached_tokens):
            return None
        handoff_id, pin = asked.handoff_id, None
        blocks, num_tokens = self._cache.hold(handoff_id, request, asked.min_cached_tokens)
        if num_tokens:
            self._owner.expect(new_pin(self._worker, request, asked, num_tokens))
            self._owner.grant(request.request_id, blocks)
            pin = self._owner.finish(request.request_id, blocks)
        if pin:
            # vLLM caches a block before the device has written it.
            announce = functools.partial(self._mode.announce, self._record(pin))
            self._receipts.after_next_step(announce)
        else:
            self._cache.let_go(handoff_id)
            self._mode.announce(Handoff(id=handoff_id))
        return pin

    def freed(self, pin: Pin) -> None:
        """Takes any pin that has ended. If it was pulled, its blocks may now be a spare copy."""
        self._cache.let_go(pin.handoff_id)
        if pin.state is State.CONFIRMED and pin.spare_from is not None:
            self.note_spare(pin.blocks, pin.spare_from)

    def note_spare(self, blocks: Blocks, from_token: int) -> None:
        """Another worker has this sequence too, and lends it if it is wanted again."""
        for group, table in zip(self._groups, blocks, strict=True):
            self._cache.note_spare(table[-(-from_token // group.block_size) :])
