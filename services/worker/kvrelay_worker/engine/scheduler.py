"""What the scheduler's hooks mean for each role. vLLM calls them all on the scheduler's thread."""

from typing import Any, Protocol

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_worker.cache import Blocks
from kvrelay_worker.connector import handles
from kvrelay_worker.connector.owner import Owner
from kvrelay_worker.connector.pulls import Pulls
from kvrelay_worker.connector.steps import Orders, PullResult
from kvrelay_worker.identity import handoff_digest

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


def _digest(worker: Worker, request: Request) -> bytes:
    lora = request.lora_request
    adapter = f"{lora.lora_name}\0{lora.lora_path}" if lora else ""
    salt = request.cache_salt or ""
    return handoff_digest(worker.identity, request.prompt_token_ids, salt, adapter)


def _as_blocks(block_ids: tuple[list[int], ...]) -> Blocks:
    return tuple(map(tuple, block_ids))


class PrefillHooks:
    def __init__(self, owner: Owner, worker: Worker, cache_manager: KVCacheManager) -> None:
        self._owner = owner
        self._pins = owner.pins
        self._worker = worker
        self._cache_manager = cache_manager

    def arrived(self, request: Request) -> None:
        if (ticket := handles.read_ticket(request.kv_transfer_params)) is not None:
            digest = _digest(self._worker, request)
            self._pins.expect(request.request_id, ticket, digest, request.num_prompt_tokens)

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
        pin = self._pins.finish(request.request_id, blocks if computed else None)
        return handles.decode_params(self._owner.record(pin)) if pin else None


class DecodeHooks:
    def __init__(self, pulls: Pulls, worker: Worker) -> None:
        self._pulls = pulls
        self._worker = worker
        self._cached_tokens = 0
        self._failed_ids: list[str] = []

    def arrived(self, request: Request) -> None:
        if handle := handles.read_handle(request.kv_transfer_params):
            digest = _digest(self._worker, request)
            self._pulls.expect(request.request_id, handle, digest, request.num_prompt_tokens)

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
