"""Turns what vLLM's scheduler does with a request into the owner's and the claimant's steps."""

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvrelay.reasons import LocalPrefill
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.handoff.claimant import Pull
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.network_thread import NetworkThread
from kvrelay_worker.handoff.owner import Pin
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.identity import adapter_digest, handoff_digest
from kvrelay_worker.kv.plan import tokens_left_out
from kvrelay_worker.local_prefill import PromptFacts, local_reason
from kvrelay_worker.rank.orders import Order, PullResult
from kvrelay_worker.transfer_params import PinRequest, PullRequest, TransferParams
from kvrelay_worker.vllm_connector.replay import Replayer
from kvrelay_worker.vllm_groups import Group, handoff_tables
from kvrelay_worker.vllm_sampling import needs_whole_prompt
from kvrelay_worker.vllm_versions import shorten_prompt

# A prefill ends as stopped when its one token happens to be the end of the text.
_COMPUTED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class SchedulerHooks:
    """vLLM calls these on its scheduler's thread, in this order for any one request."""

    def __init__(
        self,
        worker: Worker,
        mode: Mode,
        network: NetworkThread,
        cache_manager: KVCacheManager,
        groups: list[Group],
        replayer: Replayer,
    ) -> None:
        self._worker = worker
        self._mode = mode
        self._record = network.publisher.record
        self._owner = network.publisher.owner
        self._claimant = network.lookup.claimant
        self._cache_manager = cache_manager
        self._groups = groups
        self._replayer = replayer
        self._left_out = tokens_left_out(worker.layout)
        self._cached_tokens = 0
        self._failed_ids: list[str] = []

    def arrived(self, request: Request) -> None:
        # Stopping short spoils the token, which only a caller that asks for a pin is sure to drop.
        may_be_prefill = request.max_tokens == 1 and not self._left_out
        asked = self._mode.read_request(request.kv_transfer_params, may_be_prefill)
        if isinstance(asked, PinRequest):
            self._expect_pin(request, asked)
        elif asked:
            self._expect_pull(request, asked)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        # This is the first hook at which the request's grammar is compiled.
        if replay := self._mode.read_replay(request.kv_transfer_params):
            choice = request.request_id.partition("_")[0] if len(replay.token_ids) > 1 else 0
            self._replayer.begin(request, replay, int(choice))
        self._cached_tokens = cached_tokens  # vLLM allocates for the request that it last matched.
        return self._claimant.tokens_to_load(request.request_id, cached_tokens)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        if tokens_to_load:
            tokens = range(self._cached_tokens, self._cached_tokens + tokens_to_load)
            tables = handoff_tables(self._groups, _as_blocks(blocks.get_block_ids()), tokens)
            self._claimant.load(request.request_id, tables, tokens_to_load)
        else:
            self._claimant.run(request.request_id, self._cached_tokens, request.num_preemptions > 0)

    def orders(self, step: SchedulerOutput) -> list[Order]:
        self._mode.step_began()
        self._finish_failed()
        for request_id in filter(self._owner.is_computing, step.num_scheduled_tokens):
            self._owner.grant(request_id, _as_blocks(self._cache_manager.get_block_ids(request_id)))
        return self._owner.take_orders() + self._claimant.take_orders()

    def reported(self, output: KVConnectorOutput, results: list[PullResult]) -> None:
        for request_id in output.finished_sending or ():
            self._owner.freed(request_id)
        for result in results:
            self._claimant.report(result)
        for request_id in output.finished_recving or ():
            self._claimant.settled(request_id)
        self._finish_failed()

    def finished(self, request: Request, block_ids: tuple[list[int], ...]) -> TransferParams | None:
        """Returns transfer parameters if the blocks are pinned, and vLLM must not free them."""
        if request.status == RequestStatus.FINISHED_ERROR:
            # vLLM ends a request whose load failed before it passes on the ranks' results.
            self._failed_ids.append(request.request_id)
        else:
            self._claimant.finish(request.request_id)
        end, tables = request.num_prompt_tokens, None
        if request.status in _COMPUTED and request.num_computed_tokens >= end:
            tables = handoff_tables(self._groups, _as_blocks(block_ids), range(end - 1, end))
        pin = self._owner.finish(request.request_id, tables)
        return self._mode.reply(self._record(pin)) if pin else None

    def _expect_pin(self, request: Request, asked: PinRequest) -> None:
        if self._local_reason(request):
            return
        num_tokens, request_id = request.num_prompt_tokens, request.request_id
        digest, parent_id = self._digest(request, num_tokens), _parent_id(request_id)
        self._owner.expect(
            Pin(request_id, asked.handoff_id, digest, num_tokens, asked.origin, parent_id)
        )
        if self._left_out:
            shorten_prompt(request, num_tokens - self._left_out)

    def _expect_pull(self, request: Request, asked: PullRequest) -> None:
        request_id = request.request_id
        # For a request that it has rejected, vLLM sends a stand-in that is already aborted.
        reason = None if request.abort_immediately else self._local_reason(request)
        if reason:
            self._claimant.count_local(reason)
        if not (reason or request.abort_immediately):
            # A handoff may cover any prefix of the prompt. A proxy's always covers all of it.
            covered = asked.record.num_tokens if asked.record else request.num_prompt_tokens
            # The engine computes the prompt's last token itself, to sample from it.
            wanted = min(covered - self._left_out, request.num_prompt_tokens - 1)
            pull = Pull(asked, self._digest(request, covered), wanted, _parent_id(request_id))
            self._claimant.expect(request_id, pull)
        elif asked.handoff_id:  # A pull that is abandoned at once releases its handoff.
            self._claimant.expect(request_id, Pull(asked, asked.digest, 0))
            self._claimant.finish(request_id)

    def _digest(self, request: Request, num_tokens: int) -> bytes:
        lora = request.lora_request
        adapter = f"{lora.lora_name}\0{adapter_digest(lora.lora_path)}" if lora else ""
        token_ids = request.prompt_token_ids[:num_tokens]
        media = [item for item in _media(request) if item[1] < num_tokens]
        salt = request.cache_salt or ""
        return handoff_digest(self._worker.identity, token_ids, salt, adapter, media)

    def _local_reason(self, request: Request) -> LocalPrefill | None:
        """Only in a stock vLLM is there ever one: a front end has asked the same before."""
        end = request.num_prompt_tokens - self._left_out
        facts = PromptFacts(
            request.num_prompt_tokens,
            tokens_left=max(1, self._left_out),
            has_embeds=request.prompt_embeds is not None,
            has_media=any(offset + length > end for _, offset, length in _media(request)),
            wants_prompt_logprobs=needs_whole_prompt(request.sampling_params),
        )
        return local_reason(facts)

    def _finish_failed(self) -> None:
        while self._failed_ids:
            self._claimant.finish(self._failed_ids.pop())


def _media(request: Request) -> list[tuple[str, int, int]]:
    """Each item's hash, and the offset and length of its tokens."""
    items = request.mm_features or ()
    return [(item.identifier, item.mm_position.offset, item.mm_position.length) for item in items]


def _parent_id(request_id: str) -> str | None:
    """vLLM names each of `n` children by its index and its parent."""
    index, _, parent_id = request_id.partition("_")
    return parent_id if index.isdigit() else None


def _as_blocks(block_ids: tuple[list[int], ...]) -> Blocks:
    return tuple(map(tuple, block_ids))
