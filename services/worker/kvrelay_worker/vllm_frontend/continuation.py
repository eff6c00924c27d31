"""Generating on from tokens that another engine sampled, by moving them into the prompt."""

import copy
from collections.abc import AsyncGenerator
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from kvrelay_worker.frontend.retrace import Ending, Step

Outputs = AsyncGenerator[RequestOutput, None]

# These mean the same when the tokens so far are moved into the prompt. Any other, such as a
# grammar or a frequency penalty, must be at its default; so one that vLLM adds is safe too.
_SAFE = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"),
    *("allowed_token_ids", "max_tokens", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("stop", "include_stop_str_in_output", "output_text_buffer_length", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
    *("output_kind", "stream_interval", "skip_clone"),
}
_DEFAULT = SamplingParams()
_OTHERS = [name for name in _DEFAULT.__struct_fields__ if name not in _SAFE and name[0] != "_"]


def can_continue(engine: EngineClient, prompt: Any, params: SamplingParams) -> bool:
    changed = {name for name in _OTHERS if getattr(params, name) != getattr(_DEFAULT, name)}
    return (
        prompt["type"] == "token"
        and params.output_kind is RequestOutputKind.DELTA
        and changed <= ({"seed"} if not params.temperature else set())
        and not engine.model_config.logits_processors
    )


def continued(prompt: Any, params: SamplingParams, sent: list[int]) -> tuple[Any, SamplingParams]:
    """What to give the engine. Making text and finding stop strings is left to a Retrace."""
    params = copy.copy(params)
    params.max_tokens = params.max_tokens and params.max_tokens - len(sent)
    params.min_tokens = max(0, params.min_tokens - len(sent))
    params.stop, params.detokenize = [], False
    return prompt | {"prompt_token_ids": [*prompt["prompt_token_ids"], *sent]}, params


def blank_output(prompt: Any) -> RequestOutput:
    return RequestOutput("", prompt.get("prompt"), prompt.get("prompt_token_ids"), None, [], False)


def ending_of(choice: CompletionOutput) -> Ending | None:
    return Ending(choice.finish_reason, choice.stop_reason) if choice.finish_reason else None


def completion_of(index: int, step: Step) -> CompletionOutput:
    completion = CompletionOutput(index, step.text, step.token_ids, None, step.logprobs)
    if step.ending:
        completion.finish_reason = step.ending.finish_reason
        completion.stop_reason = step.ending.stop_reason
    return completion
