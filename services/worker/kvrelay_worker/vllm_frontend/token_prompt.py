"""One prompt on a decode worker's engine, as the dispatcher wants it."""

import copy
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams

from kvrelay.reasons import LocalPrefill
from kvrelay.v1.worker_pb2 import FirstToken, FirstTokenSampling
from kvrelay_worker.frontend.retrace import Ending, Retrace
from kvrelay_worker.local_prefill import Prompt
from kvrelay_worker.vllm_frontend.continuation import (
    Outputs,
    blank_output,
    can_continue,
    completion_of,
    continued,
    ending_of,
)
from kvrelay_worker.vllm_versions import needs_whole_prompt, new_detokenizer

TRANSFER = "kv_transfer_params"


class Generation:
    def __init__(
        self,
        engine: EngineClient,
        submit: Callable[[Any, SamplingParams], Outputs],
        prompt: Any,
        params: SamplingParams,
        options: dict[str, Any],
    ) -> None:
        """Takes `generate` with all but its first two arguments given, and then those."""
        self._engine = engine
        self._submit = submit
        self._input, self._params = prompt, params
        self._blank = blank_output(prompt)
        self._retrace: Retrace | None = None
        cache, adapter = engine.vllm_config.cache_config, options.get("lora_request")
        self._cached_block_size = cache.block_size if cache.enable_prefix_caching else 0
        self.prompt = Prompt(
            token_ids=prompt.get("prompt_token_ids") or (),
            cache_salt=prompt.get("cache_salt") or "",
            priority=options.get("priority", 0),
            adapter=adapter.lora_name if adapter else "",
            must_prefill_locally=self._local_need(),
        )

    def first_token_sampling(self) -> dict[str, Any] | None:
        params = self._params
        if self._retrace or not can_continue(self._engine, self._input, params):
            return None
        sampling = {f.name: getattr(params, f.name) for f in FirstTokenSampling.DESCRIPTOR.fields}
        # An empty list is an error, which the message would pass off as no list.
        return (
            None
            if params.allowed_token_ids == []
            else sampling | {"min_tokens": min(1, params.min_tokens)}
        )

    def begin_with(self, first: FirstToken) -> RequestOutput:
        ending = Ending("length") if self._params.max_tokens == 1 else None
        if first.stops:
            ending = Ending("stop", first.token_id if first.is_stop_token else None)
        self._retrace = Retrace((), new_detokenizer(self._engine, self._input, self._params))
        self._retrace.add([first.token_id], (), ending)
        self._input, self._params = continued(self._input, self._params, [first.token_id])
        self.prompt = replace(self.prompt, token_ids=self._input["prompt_token_ids"])
        output = copy.copy(self._blank)
        output.num_cache_creation_tokens = 0
        return self._retraced(output, self._retrace)

    def start(self, transfer_params: dict[str, Any] | None) -> Outputs:
        params = copy.copy(self._params)
        if transfer_params:
            params.extra_args = (params.extra_args or {}) | {TRANSFER: transfer_params}
        outputs = self._submit(self._input, params)
        return self._after_first_token(outputs, self._retrace) if self._retrace else outputs

    def is_last(self, output: RequestOutput) -> bool:
        return bool(output.finished)

    def is_error(self, output: RequestOutput) -> bool:
        return any(choice.finish_reason == "error" for choice in output.outputs)

    def set_cached_tokens(self, output: RequestOutput, cached_tokens: int) -> None:
        output.num_cached_tokens = cached_tokens
        block_size = self._cached_block_size
        if block_size and getattr(output, "num_cache_creation_tokens", None) is not None:
            in_full_blocks = len(output.prompt_token_ids) // block_size * block_size
            output.num_cache_creation_tokens = max(0, in_full_blocks - cached_tokens)

    async def _after_first_token(self, outputs: Outputs, retrace: Retrace) -> Outputs:
        async with aclosing(outputs):
            async for output in outputs:
                (choice,) = output.outputs
                if choice.finish_reason in ("error", "abort"):
                    yield output
                elif choice.token_ids:
                    retrace.add(choice.token_ids, (), ending_of(choice))
                    yield self._retraced(output, retrace)
                    if retrace.finished:
                        return

    def _retraced(self, output: RequestOutput, retrace: Retrace) -> RequestOutput:
        output.outputs = [completion_of(0, step) for step in retrace.steps()]
        output.prompt_token_ids, output.finished = self._blank.prompt_token_ids, retrace.finished
        return output

    def _local_need(self) -> LocalPrefill | None:
        if self._input["type"] == "embeds":
            return LocalPrefill.PROMPT_EMBEDS
        if self._input["type"] != "token":
            return LocalPrefill.MEDIA
        if needs_whole_prompt(self._params):
            return LocalPrefill.PROMPT_LOGPROBS
        if self._params.n > 1 and not self._cached_block_size:
            return LocalPrefill.SEVERAL_CHOICES  # They share one pull through the prefix cache.
        return None
