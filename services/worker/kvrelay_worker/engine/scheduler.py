"""Turns what vLLM's scheduler does with a request into the owner's and the claimant's steps."""

import math

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvrelay.fleet.reasons import LocalPrefill
from kvrelay.v1.control_pb2 import KvRequest, PullRequest
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.engine.loans import Loans
from kvrelay_worker.engine.moves import Moves
from kvrelay_worker.engine.pins import digest_of, media_of, new_pin, parent_id, spare_from
from kvrelay_worker.engine.prefill_guard import PrefillGuard
from kvrelay_worker.engine.prefix_cache import PrefixCache
from kvrelay_worker.engine.pull_ahead import AwaitedTokens, Chunks
from kvrelay_worker.engine.receipts import Receipts
from kvrelay_worker.engine.replay import Replayer
from kvrelay_worker.engine.room import Room
from kvrelay_worker.handoff.claimant import Pull
from kvrelay_worker.handoff.mailbox import Mailbox
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.network_thread import NetworkThread
from kvrelay_worker.handoff.owner import Pin
from kvrelay_worker.handoff.starvation import Starvation
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.plan import num_ranks, tokens_left_out
from kvrelay_worker.local_prefill import PromptFacts, local_reason
from kvrelay_worker.rank.orders import Order, PullResult
from kvrelay_worker.transfer_params import TransferParams
from kvrelay_worker.vllm_groups import Group, handoff_tables
from kvrelay_worker.vllm_patches.scheduler import shorten_prompt
from kvrelay_worker.vllm_sampling import needs_whole_prompt

# A prefill ends as stopped when its one token happens to be the end of the text.
_COMPUTED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
_NOTHING = KvRequest()


class SchedulerHooks:
    """The connector's hooks on the scheduler's thread, in the order that a request meets them."""

    def __init__(
        self,
        worker: Worker,
        mode: Mode,
        mailbox: Mailbox,
        network: NetworkThread,
        cache_manager: KVCacheManager,
        groups: list[Group],
        replayer: Replayer,
        starvation: Starvation,
        may_prefill: bool,
    ) -> None:
        self._worker = worker
        self._mode = mode
        self._mailbox = mailbox
        self._record = network.publisher.record
        self._owner = network.publisher.owner
        self._claimant = network.lookup.claimant
        self._cache_manager = cache_manager
        self._groups = groups
        self._replayer = replayer
        self._left_out = tokens_left_out(worker.layout)
        self._cached_tokens = 0
        self._failed_ids: list[str] = []
        self._cache = PrefixCache(cache_manager)
        self._receipts = Receipts(num_ranks(worker.layout))
        self._loans = Loans(worker, mailbox, network.publisher, self._receipts, self._cache, groups)
        self._chunks = Chunks(mailbox, network.publisher, self._receipts, cache_manager, groups)
        self._awaited_tokens = AwaitedTokens()
        self._moves = Moves(worker, mailbox, self._owner)
        self._starvation = starvation
        self._guard = PrefillGuard(math.inf if may_prefill else max(1, self._left_out))
        self._room = Room(self._owner, self._claimant, cache_manager, self._cache, starvation)
        # By request id, until the request ends.
        self._asked: dict[str, KvRequest] = {}

    def arrived(self, request: Request) -> None:
        """Reads what a new request asks for, and tells the owner or the claimant to expect it."""
        self._cache.evict_spare_first()  # An idle engine allocates before it reaches `orders`.
        # A request for one token may be a proxy's prefill. But a prefill that leaves out the last
        # tokens samples a wrong one, so such an engine takes it for one only if it asks for a pin.
        may_be_prefill = request.max_tokens == 1 and not self._left_out
        asked = self._mode.read_request(request.kv_transfer_params, may_be_prefill)
        self._asked[request.request_id] = asked
        if asked.HasField("prefill"):
            self._expect_prefill(request, asked)
        elif asked.HasField("pull"):
            num_tokens = request.num_prompt_tokens + asked.pull.takes_token
            self._expect_pull(request, asked.pull, num_tokens)
            if asked.pull.takes_token:
                self._awaited_tokens.expect(request)
        if asked.HasField("move"):
            self._moves.expect(request, asked.move)

    def asked_of(self, request: Request) -> KvRequest:
        return self._asked.get(request.request_id, _NOTHING)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        """How many tokens will be pulled. None means that vLLM must ask again later."""
        asked = self.asked_of(request)
        if asked.HasField("replay"):  # This is the first hook at which the grammar is compiled.
            self._replayer.begin(request, asked.replay)
        self._cached_tokens = cached_tokens  # vLLM allocates for the request that it last matched.
        num_tokens = self._claimant.tokens_to_load(request.request_id, cached_tokens)
        if num_tokens is not None:
            num_tokens = self._guard.tokens_to_load(request, cached_tokens, num_tokens)
        self._room.asked(wants_blocks=num_tokens is not None)
        return num_tokens

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        """Starts the request's pull into its new blocks, or notes that it is about to run."""
        self._room.allocated(request, is_for_pull=bool(tokens_to_load))
        if self._guard.fails(request, tokens_to_load):
            return
        if tokens_to_load:
            tokens = range(self._cached_tokens, self._cached_tokens + tokens_to_load)
            tables = handoff_tables(self._groups, _as_blocks(blocks.get_block_ids()), tokens)
            self._claimant.load(request.request_id, tables, tokens_to_load)
        else:
            self._claimant.run(request.request_id, self._cached_tokens, request.num_preemptions > 0)

    def orders(self, step: SchedulerOutput) -> list[Order]:
        """What the ranks are to do with the step that vLLM has just scheduled."""
        self._cache.step_began()
        self._finish_failed()
        self._moves.scheduled(step)
        self._room.make(step)
        # Steps stop counting while starvation lasts, so that the front end sees a hung engine.
        if not self._starvation.is_overdue:
            self._mailbox.steps += 1
        for request_id in filter(self._owner.is_computing, step.num_scheduled_tokens):
            self._owner.grant(request_id, _as_blocks(self._cache_manager.get_block_ids(request_id)))
        self._chunks.scheduled(step)
        return [
            *self._owner.take_orders(),
            *self._receipts.take_orders(),
            *self._claimant.take_orders(),
            *self._guard.take_orders(),
        ]

    def reported(
        self, output: KVConnectorOutput, results: list[PullResult], receipts: list[int]
    ) -> None:
        """Takes what the ranks reported at the end of a step."""
        for pin in filter(None, map(self._owner.freed, output.finished_sending or ())):
            self._loans.freed(pin)
        self._receipts.reported(receipts)
        for result in results:
            if self._claimant.report(result):
                self._awaited_tokens.pulled(result.request_id, result.next_token)
        for request_id in output.finished_recving or ():
            self._claimant.settled(request_id)
            self._room.pull_settled(request_id)
        self._finish_failed()

    def finished(self, request: Request, block_ids: tuple[list[int], ...]) -> TransferParams | None:
        """Ends a request's pull, and pins its blocks if it asked for that.

        Returns transfer parameters if the blocks are pinned, and vLLM must not free them.
        """
        if request.status == RequestStatus.FINISHED_ERROR:
            # vLLM ends a request whose load failed before it passes on the ranks' results.
            self._failed_ids.append(request.request_id)
        else:
            self._claimant.finish(request.request_id)
        asked = self._asked.pop(request.request_id, _NOTHING)
        blocks = _as_blocks(block_ids)
        self._room.forget(request.request_id)
        self._awaited_tokens.finished(request.request_id)
        self._chunks.finished(request.request_id)
        from_token = spare_from(asked.pull)
        if from_token is not None:
            self._loans.note_spare(blocks, from_token)
        if asked.HasField("loan"):
            pin = self._loans.lend(request, asked.loan)
        else:
            num_tokens = self._moves.finished(request, asked.move) or request.num_prompt_tokens
            pin = self._pin_computed(request, blocks, num_tokens)
        return self._mode.reply(self._record(pin)) if pin else None

    def only_waits(self, num_waiting: int) -> bool:
        """With no request running: whether nobody needs a step until a pull has ended.

        The blocks of a pin that has ended can wait for the next step, as no request wants any.
        """
        return not self._receipts.are_awaited() and num_waiting == self._claimant.num_pulling()

    def _pin_computed(self, request: Request, blocks: Blocks, num_tokens: int) -> Pin | None:
        """Pins the KV of the first `num_tokens`, if a pin is expected and they were computed."""
        tables = None
        if request.status in _COMPUTED and request.num_computed_tokens >= num_tokens:
            tables = handoff_tables(self._groups, blocks, range(num_tokens - 1, num_tokens))
        return self._owner.finish(request.request_id, tables, request.all_token_ids[-1])

    def _expect_prefill(self, request: Request, asked: KvRequest) -> None:
        if self._local_reason(request):
            return
        num_tokens = request.num_prompt_tokens
        pin = new_pin(self._worker, request, asked.prefill, num_tokens)
        if asked.prefill.is_pulled_ahead:
            self._chunks.expect(request, pin)
        self._owner.expect(pin)
        if asked.HasField("pull"):  # It borrows the prompt's start.
            self._expect_pull(request, asked.pull, num_tokens - self._left_out)
        if self._left_out:
            shorten_prompt(request, num_tokens - self._left_out)

    def _expect_pull(self, request: Request, asked: PullRequest, num_tokens: int) -> None:
        """Tells the claimant of a pull. This engine needs the KV of `num_tokens` of the prompt."""
        request_id = request.request_id
        # For a request that it has rejected, vLLM sends a stand-in that is already aborted.
        reason = None if request.abort_immediately else self._local_reason(request)
        if reason:
            self._claimant.count_local(reason)
        if not (reason or request.abort_immediately):
            # A handoff may cover any prefix of the prompt. A proxy's always covers all of it.
            covered = asked.record.num_tokens or request.num_prompt_tokens
            left_out = 0 if asked.record.is_loan else self._left_out
            # The engine computes the prompt's last token itself, to sample from it.
            wanted = min(covered - left_out, num_tokens - 1)
            pull = Pull(
                asked, digest_of(self._worker, request, covered), wanted, parent_id(request_id)
            )
            self._claimant.expect(request_id, pull)
        elif asked.handoff_id:  # A pull that is abandoned at once releases its handoff.
            self._claimant.expect(request_id, Pull(asked, asked.digest, 0))
            self._claimant.finish(request_id)

    def _local_reason(self, request: Request) -> LocalPrefill | None:
        """Why the request cannot be handed off. A front end never sends one that cannot."""
        end = request.num_prompt_tokens - self._left_out
        facts = PromptFacts(
            request.num_prompt_tokens,
            tokens_left=max(1, self._left_out),
            has_embeds=request.prompt_embeds is not None,
            has_media=any(offset + length > end for _, offset, length in media_of(request)),
            wants_prompt_logprobs=needs_whole_prompt(request.sampling_params),
        )
        return local_reason(facts)

    def _finish_failed(self) -> None:
        while self._failed_ids:
            self._claimant.finish(self._failed_ids.pop())


def _as_blocks(block_ids: tuple[list[int], ...]) -> Blocks:
    return tuple(map(tuple, block_ids))
