"""Where kvrelay meets `EngineClient.generate`, in each role."""

import asyncio
import copy
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from kvrelay.errors import SetupError, first_line
from kvrelay.reasons import LocalPrefill
from kvrelay_worker.engine.migration import Outputs, StreamedPrompt
from kvrelay_worker.engine.versions import needs_whole_prompt
from kvrelay_worker.front.dispatch import ROUTE, Dispatcher, HandoffFailed
from kvrelay_worker.front.journal import Diverged
from kvrelay_worker.front.policy import Prompt
from kvrelay_worker.front.prefill import Computed, EngineRefusal

_TRANSFER = "kv_transfer_params"


class PrefillEngine:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._adapters: dict[str, LoRARequest] = {}

    async def load_adapters(self, paths: dict[str, str]) -> None:
        for number, (name, path) in enumerate(paths.items(), 1):
            self._adapters[name] = LoRARequest(name, number, path)
            try:
                await self._engine.add_lora(self._adapters[name])
            except Exception as error:
                raise SetupError(f"cannot load the adapter {name}: {first_line(error)}") from None

    async def compute(
        self, engine_index: int, prompt: Prompt, transfer_params: dict[str, Any]
    ) -> Computed:
        """Prefill's one token is dropped, so none of the client's sampling settings matter here."""
        if prompt.adapter and prompt.adapter not in self._adapters:
            raise EngineRefusal(404, f"the adapter {prompt.adapter} is not loaded")
        params = SamplingParams(
            max_tokens=1, temperature=0, detokenize=False, extra_args={_TRANSFER: transfer_params}
        )
        tokens = {"type": "token", "prompt_token_ids": prompt.token_ids}
        if prompt.cache_salt:
            tokens["cache_salt"] = prompt.cache_salt
        generation = self._engine.generate(
            tokens,
            params,
            f"prefill-{secrets.token_hex(8)}",
            priority=prompt.priority,
            lora_request=self._adapters.get(prompt.adapter),
            data_parallel_rank=engine_index,
        )
        try:
            outputs = [output async for output in generation]
        except Exception as error:
            if self._engine.errored:
                raise EngineRefusal(502, "its engine has died") from error
            refusal = create_error_response(error).error
            raise EngineRefusal(refusal.code, refusal.message) from error
        return Computed(outputs[-1].kv_transfer_params, outputs[-1].num_cached_tokens or 0)


def cached_block_size(engine: EngineClient) -> int:
    """Tokens in a block of the prefix cache. 0 if that cache is off."""
    config = engine.vllm_config.cache_config
    return int(config.block_size) if config.enable_prefix_caching else 0


class DecodeEngine:
    """Stands in for the engine before vLLM's OpenAI layer, which has made tokens of the prompt."""

    def __init__(self, engine: EngineClient, dispatchers: Sequence[Dispatcher]) -> None:
        """Takes one dispatcher for each data-parallel engine."""
        self._engine = engine
        self._dispatchers = dispatchers
        self._cached_block_size = cached_block_size(engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> Outputs:
        route = ROUTE.get()
        dispatcher = self._dispatchers[route.engine_index]
        options["data_parallel_rank"] = route.engine_index
        adapter = options.get("lora_request")

        def run(prompt: Any, params: SamplingParams) -> Outputs:
            def start(params: SamplingParams) -> Any:
                return self._engine.generate(prompt, params, request_id, **options)

            described = Prompt(
                token_ids=prompt.get("prompt_token_ids") or (),
                cache_salt=prompt.get("cache_salt") or "",
                priority=options.get("priority", 0),
                adapter=adapter.lora_name if adapter else "",
                must_prefill_locally=self._local_need(prompt, params),
            )
            generation = _Generation(start, params, self._cached_block_size)
            return _unless_aborted(dispatcher.generate(described, generation))

        # A client must not choose the peer that this worker dials, so its own are dropped.
        params = copy.copy(sampling_params)
        params.extra_args = {
            k: v for k, v in (params.extra_args or {}).items() if k != _TRANSFER
        } or None
        if params.output_kind is not RequestOutputKind.DELTA:
            return _reporting_failures(run(prompt, params))
        streamed = StreamedPrompt(self._engine, route.exchange.journal, prompt, params, run)
        return _reporting_failures(streamed.outputs(dispatcher.tally.count))

    async def notify_kv_transfer_request_rejected(self, *args: Any, **kwargs: Any) -> None:
        """vLLM would pass a client's own transfer parameters to the connector here."""

    def _local_need(self, prompt: Any, params: SamplingParams) -> LocalPrefill | None:
        if prompt["type"] == "embeds":
            return LocalPrefill.PROMPT_EMBEDS
        if prompt["type"] != "token":
            return LocalPrefill.MEDIA
        if needs_whole_prompt(params):
            return LocalPrefill.PROMPT_LOGPROBS
        if params.n > 1 and not self._cached_block_size:
            return LocalPrefill.SEVERAL_CHOICES  # They share one pull through the prefix cache.
        return None


class _Aborted(Exception):
    """The engine is stopping. kvrelay's own aborts come after it has stopped reading."""


async def _unless_aborted(outputs: Outputs) -> Outputs:
    async with aclosing(outputs):
        async for output in outputs:
            if any(choice.finish_reason == "abort" for choice in output.outputs):
                raise _Aborted
            yield output


async def _reporting_failures(outputs: Outputs) -> Outputs:
    exchange = ROUTE.get().exchange
    try:
        async with aclosing(outputs):
            async for output in outputs:
                yield output
        return
    except HandoffFailed as failure:
        exchange.fail(HTTPStatus.SERVICE_UNAVAILABLE, str(failure))
    except Diverged as why:
        exchange.diverged(why)
    except _Aborted:
        exchange.give_up()
    await asyncio.Future()  # vLLM now sees a disconnect, and cancels the request.


@dataclass(frozen=True)
class _Generation:
    generate: Callable[[SamplingParams], AsyncGenerator[RequestOutput, None]]
    params: SamplingParams
    cached_block_size: int

    def start(self, transfer_params: dict[str, Any] | None) -> AsyncGenerator[RequestOutput, None]:
        params = copy.copy(self.params)
        if transfer_params:
            params.extra_args = (params.extra_args or {}) | {_TRANSFER: transfer_params}
        return self.generate(params)

    def is_error(self, output: RequestOutput) -> bool:
        return any(choice.finish_reason == "error" for choice in output.outputs)

    def set_cached_tokens(self, output: RequestOutput, cached_tokens: int) -> None:
        output.num_cached_tokens = cached_tokens
        if (
            self.cached_block_size
            and getattr(output, "num_cache_creation_tokens", None) is not None
        ):
            num_tokens = len(output.prompt_token_ids)
            in_full_blocks = num_tokens - num_tokens % self.cached_block_size
            output.num_cache_creation_tokens = max(0, in_full_blocks - cached_tokens)
