"""The engine's part in pulling ahead: a prompt's chunks move while prefill computes the next.

`frontend/pull_ahead.py` starts such a pull, and `rank/pull_ahead.py` carries it out. Both classes
here are called on the scheduler's thread.
"""

import functools
from collections.abc import Callable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay_worker.engine.receipts import Receipts
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.owner import Pin
from kvrelay_worker.handoff.publisher import Publisher
from kvrelay_worker.vllm_groups import Group, settled_blocks
from kvrelay_worker.vllm_patches.scheduler import extend_prompt


class AwaitedTokens:
    """On the claimant: prompts that will end with the token that their owner is yet to sample."""

    def __init__(self) -> None:
        self._fill_in: dict[str, Callable[[int], None]] = {}

    def expect(self, request: Request) -> None:
        """Adds a placeholder for that token to the request's prompt."""
        self._fill_in[request.request_id] = extend_prompt(request)

    def pulled(self, request_id: str, next_token: int) -> None:
        """Replaces the request's placeholder, if it has one, with the owner's token."""
        if fill_in := self._fill_in.pop(request_id, None):
            fill_in(next_token)

    def finished(self, request_id: str) -> None:
        self._fill_in.pop(request_id, None)


class Chunks:
    """On the owner: offers each chunk of a prompt once every rank has computed it."""

    def __init__(
        self,
        mailbox: Mailbox,
        publisher: Publisher,
        receipts: Receipts,
        cache_manager: KVCacheManager,
        groups: list[Group],
    ) -> None:
        self._mailbox = mailbox
        self._receipts = receipts
        self._owner = publisher.owner
        self._record = publisher.record
        self._cache_manager = cache_manager
        self._groups = groups
        # By request id: those that have yet to run, and those whose record has been announced.
        self._waiting: dict[str, tuple[Request, Pin]] = {}
        self._announced: dict[str, Request] = {}

    def expect(self, request: Request, pin: Pin) -> None:
        """Lets a claimant pull the request's prompt ahead. Call it before `Owner.expect`."""
        pin.computed = tuple(() for _ in self._groups)
        self._waiting[request.request_id] = request, pin

    def scheduled(self, step: SchedulerOutput) -> None:
        """Announces each prompt that needs more steps than this, and offers this step's chunks.

        vLLM calls for a step's orders before it counts the step's tokens as computed.
        """
        if not (self._waiting or self._announced):
            return
        for request_id in self._waiting.keys() & step.num_scheduled_tokens.keys():
            request, pin = self._waiting.pop(request_id)
            if _end(request, step) < request.num_prompt_tokens:
                self._announced[request_id] = request
                self._mailbox.send(self._record(pin))
        for request_id, request in list(self._announced.items()):
            if request.num_preemptions:
                del self._announced[request_id]
                self._owner.preempted(request_id)
            elif request_id in step.num_scheduled_tokens:
                self._offer(request, _end(request, step))

    def finished(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        if (request := self._announced.pop(request_id, None)) and request.num_preemptions:
            self._owner.preempted(request_id)

    def _offer(self, request: Request, num_tokens: int) -> None:
        if num_tokens < request.num_prompt_tokens:  # The last chunk comes with the pin.
            tables = self._cache_manager.get_block_ids(request.request_id)
            blocks = settled_blocks(self._groups, tuple(map(tuple, tables)), num_tokens)
            self._owner.settle(request.request_id, blocks)
            advance = functools.partial(self._owner.advance, request.request_id, blocks)
            self._receipts.after_next_step(advance)


def _end(request: Request, step: SchedulerOutput) -> int:
    """How many of the request's tokens have KV after the step."""
    return int(request.num_computed_tokens + step.num_scheduled_tokens[request.request_id])
