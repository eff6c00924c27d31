"""What the scheduler's hooks mean for each role. vLLM calls them all on the scheduler's thread."""

from typing import Any, Protocol

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvrelay.reasons import LocalPrefill
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker import transfer_params
from kvrelay_worker.handoff.claimant import Pulls
from kvrelay_worker.handoff.publisher import Owner
from kvrelay_worker.kv.cache import Blocks
from kvrelay_worker.kv.identity import adapter_digest, handoff_digest
from kvrelay_worker.rank.orders import Orders, PullResult
from kvrelay_worker.vllm_versions import drop_last_prompt_token, needs_whole_prompt

# A prefill ends as stopped when its one token happens to be the end of the text.
_COMPUTED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class Hooks(Protocol):
    def arrived(self, request: Request) -> None: ...

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None: ...

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None: ...

    def orders(self, step: SchedulerOutput) -> Orders: ...

    def reported(self, output: KVConnectorOutput, results: list[PullResult]) -> None: ...

    def finished(self, request: Request, blocks: Blocks) -> dict[str, Any] | None:
        """Returns transfer parameters if the blocks are pinned, and vLLM must not free them."""


def _digest(worker: Worker, request: Request, num_tokens: int | None = None) -> bytes:
    lora = request.lora_request
    adapter = f"{lora.lora_name}\0{adapter_digest(lora.lora_path)}" if lora else ""
    salt = request.cache_salt or ""
    return handoff_digest(worker.identity, request.prompt_token_ids[:num_tokens], salt, adapter)


def _local_need(request: Request) -> LocalPrefill | None:
    """Why no handoff can serve the request. A front end has seen to this already."""
    if request.prompt_embeds is not None:
        return LocalPrefill.PROMPT_EMBEDS
    if request.mm_features:
        return LocalPrefill.MEDIA
    if needs_whole_prompt(request.sampling_params):
        return LocalPrefill.PROMPT_LOGPROBS
    return LocalPrefill.SHORT_PROMPT if request.num_prompt_tokens < 2 else None


def _parent_id(request_id: str) -> str | None:
    """vLLM names each of `n` children by its index and its parent."""
    index, _, parent_id = request_id.partition("_")
    return parent_id if index.isdigit() else None


def _as_blocks(block_ids: tuple[list[int], ...]) -> Blocks:
    return tuple(map(tuple, block_ids))


class PrefillHooks:
    def __init__(
        self,
        owner: Owner,
        worker: Worker,
        cache_manager: KVCacheManager,
        has_front_end: bool,
    ) -> None:
        self._owner = owner
        self._pins = owner.pins
        self._worker = worker
        self._cache_manager = cache_manager
        self._stops_short = worker.layout.stops_short
        self._has_front_end = has_front_end

    def arrived(self, request: Request) -> None:
        ticket = transfer_params.read_ticket(request.kv_transfer_params)
        # With no parameters at all, asking for one token is what marks a prefill.
        wanted = ticket is not None or (not request.kv_transfer_params and request.max_tokens == 1)
        # A prompt that is cut short gives a meaningless token, which only a proxy is sure to drop.
        wanted = wanted and (ticket is not None or not self._stops_short)
        if wanted and not _local_need(request):
            digest = _digest(self._worker, request)
            # A proxy passes `n` on to prefill, and gets only the last child's parameters back.
            ticket = ticket if self._has_front_end else _parent_id(request.request_id)
            origin = (
                transfer_params.read_origin(request.kv_transfer_params)
                if self._has_front_end
                else None
            )
            self._pins.expect(
                request.request_id, ticket or "", digest, request.num_prompt_tokens, origin
            )
            if self._stops_short:
                drop_last_prompt_token(request)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int:
        return 0

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        pass

    def orders(self, step: SchedulerOutput) -> Orders:
        for request_id in filter(self._pins.is_computing, step.num_scheduled_tokens):
            blocks = _as_blocks(self._cache_manager.get_block_ids(request_id))
            self._pins.grant_early(request_id, blocks)
        return self._pins.take_orders()

    def reported(self, output: KVConnectorOutput, results: list[PullResult]) -> None:
        for request_id in output.finished_sending or ():
            self._pins.freed(request_id)

    def finished(self, request: Request, blocks: Blocks) -> dict[str, Any] | None:
        computed = (
            request.status in _COMPUTED and request.num_computed_tokens >= request.num_prompt_tokens
        )
        if (pin := self._pins.finish(request.request_id, blocks if computed else None)) is None:
            return None
        reply = (
            transfer_params.front_params if self._has_front_end else transfer_params.proxy_params
        )
        return reply(self._owner.record(pin))


class DecodeHooks:
    def __init__(self, pulls: Pulls, worker: Worker, has_front_end: bool) -> None:
        self._pulls = pulls
        self._worker = worker
        self._read_handle = (
            transfer_params.read_front_handle
            if has_front_end
            else transfer_params.read_proxy_handle
        )
        self._cached_tokens = 0
        self._failed_ids: list[str] = []

    def arrived(self, request: Request) -> None:
        if (handle := self._read_handle(request.kv_transfer_params)) is None:
            return
        # For a request that it has rejected, vLLM sends a stand-in that is already aborted.
        rejected = request.abort_immediately
        need = None if rejected else _local_need(request)
        if not rejected and not need:
            # A prompt that ends with prefill's first token is one longer than its handoff.
            wanted = request.num_prompt_tokens - 1
            has_first_token = handle.carried and handle.carried.num_tokens == wanted
            digest = _digest(self._worker, request, wanted if has_first_token else None)
            parent_id = _parent_id(request.request_id)
            self._pulls.expect(
                request.request_id, handle, digest, request.num_prompt_tokens, parent_id
            )
            return
        if need:
            self._pulls.count_local(need)
        if handle.handoff_id:  # A pull that is abandoned at once releases its handoff.
            self._pulls.expect(request.request_id, handle, handle.digest, 1)
            self._pulls.finish(request.request_id)

    def tokens_to_load(self, request: Request, cached_tokens: int) -> int | None:
        self._cached_tokens = cached_tokens  # vLLM allocates for the request that it last matched.
        return self._pulls.tokens_to_load(request.request_id, cached_tokens)

    def allocated(self, request: Request, blocks: KVCacheBlocks, tokens_to_load: int) -> None:
        if tokens_to_load:
            self._pulls.load(request.request_id, _as_blocks(blocks.get_block_ids()), tokens_to_load)
        else:
            self._pulls.run(request.request_id, self._cached_tokens, request.num_preemptions > 0)

    def orders(self, step: SchedulerOutput) -> Orders:
        self._finish_failed()
        return self._pulls.take_orders()

    def reported(self, output: KVConnectorOutput, results: list[PullResult]) -> None:
        for result in results:
            self._pulls.report(result)
        self._finish_failed()

    def finished(self, request: Request, blocks: Blocks) -> None:
        if request.status == RequestStatus.FINISHED_ERROR:
            # vLLM ends a request whose load failed before it passes on the ranks' results.
            self._failed_ids.append(request.request_id)
        else:
            self._pulls.finish(request.request_id)

    def _finish_failed(self) -> None:
        while self._failed_ids:
            self._pulls.finish(self._failed_ids.pop())
