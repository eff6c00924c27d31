"""Where kvrelay meets `EngineClient.generate`, in each role."""

import copy
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.reasons import LocalPrefill
from kvrelay_worker.front.dispatch import Dispatcher
from kvrelay_worker.front.policy import Prompt
from kvrelay_worker.front.prefill import Computed, EngineRefusal

_TRANSFER = "kv_transfer_params"


async def compute_prompt(
    engine: EngineClient, prompt: Prompt, transfer_params: dict[str, Any]
) -> Computed:
    """Prefill's one token is dropped, so none of the client's sampling settings matter here."""
    params = SamplingParams(
        max_tokens=1, temperature=0, detokenize=False, extra_args={_TRANSFER: transfer_params}
    )
    tokens = {"type": "token", "prompt_token_ids": prompt.token_ids}
    if prompt.cache_salt:
        tokens["cache_salt"] = prompt.cache_salt
    request_id = f"prefill-{secrets.token_hex(8)}"
    try:
        outputs = [
            o async for o in engine.generate(tokens, params, request_id, priority=prompt.priority)
        ]
    except Exception as error:
        refusal = create_error_response(error).error
        raise EngineRefusal(refusal.code, refusal.message) from error
    return Computed(outputs[-1].kv_transfer_params, outputs[-1].num_cached_tokens or 0)


def cached_block_size(engine: EngineClient) -> int:
    """Tokens in a block of the prefix cache. 0 if that cache is off."""
    config = engine.vllm_config.cache_config
    return int(config.block_size) if config.enable_prefix_caching else 0


class DecodeEngine:
    """Stands in for the engine before vLLM's OpenAI layer, which has made tokens of the prompt."""

    def __init__(self, engine: EngineClient, dispatcher: Dispatcher) -> None:
        self._engine = engine
        self._dispatcher = dispatcher
        self._cached_block_size = cached_block_size(engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        def start(params: SamplingParams) -> Any:
            return self._engine.generate(prompt, params, request_id, **options)

        described = Prompt(
            token_ids=prompt.get("prompt_token_ids") or (),
            cache_salt=prompt.get("cache_salt") or "",
            priority=options.get("priority", 0),
            must_prefill_locally=self._local_need(prompt, sampling_params, options),
        )
        generation = _Generation(start, sampling_params, self._cached_block_size)
        return self._dispatcher.generate(described, generation)

    async def notify_kv_transfer_request_rejected(self, *args: Any, **kwargs: Any) -> None:
        """vLLM would pass a client's own transfer parameters to the connector here."""

    def _local_need(
        self, prompt: Any, params: SamplingParams, options: dict[str, Any]
    ) -> LocalPrefill | None:
        if prompt["type"] == "embeds":
            return LocalPrefill.PROMPT_EMBEDS
        if prompt["type"] != "token":
            return LocalPrefill.MEDIA
        if params.skip_reading_prefix_cache or params.prompt_logprobs is not None:
            return LocalPrefill.PROMPT_LOGPROBS
        if options.get("lora_request"):
            return LocalPrefill.ADAPTER
        if params.n > 1 and not self._cached_block_size:
            return LocalPrefill.SEVERAL_CHOICES  # They share one pull through the prefix cache.
        return None


@dataclass(frozen=True)
class _Generation:
    generate: Callable[[SamplingParams], AsyncGenerator[RequestOutput, None]]
    params: SamplingParams
    cached_block_size: int

    def start(self, transfer_params: dict[str, Any] | None) -> AsyncGenerator[RequestOutput, None]:
        # A client must not choose the peer that this worker dials, so its own are dropped.
        extra = {k: v for k, v in (self.params.extra_args or {}).items() if k != _TRANSFER}
        if transfer_params:
            extra[_TRANSFER] = transfer_params
        params = copy.copy(self.params)
        params.extra_args = extra or None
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
