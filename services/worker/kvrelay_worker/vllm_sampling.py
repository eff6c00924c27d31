"""Which of vLLM's sampling options survive a change of engine.

Both lists name what is safe. So an option that vLLM adds later counts as unsafe whenever a request
sets it, which costs only time.
"""

import itertools
import operator
from importlib.metadata import entry_points

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams

from kvrelay_worker.transfer_params import TRANSFER

# These mean the same when the tokens so far are moved into the prompt.
_SAFE_TO_CONTINUE = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"),
    *("allowed_token_ids", "max_tokens", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("stop", "include_stop_str_in_output", "output_text_buffer_length", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
    *("output_kind", "stream_interval", "skip_clone"),
}
# These need nothing of the prompt but its tokens and its KV.
_SAFE_TO_PULL = {
    *_SAFE_TO_CONTINUE,
    *("n", "seed", "presence_penalty", "frequency_penalty", "structured_outputs", "bad_words"),
    *("logprobs", "logprob_token_ids", "flat_logprobs", "thinking_token_budget"),
    *("repetition_detection", "watermarking", "extra_args"),
}
_DEFAULT = SamplingParams()
_OPTIONS = [name for name in _DEFAULT.__struct_fields__ if not name.startswith("_")]
_values = operator.attrgetter(*_OPTIONS)
_DEFAULT_VALUES = _values(_DEFAULT)
_HAS_PROCESSOR_PLUGINS = bool(entry_points(group="vllm.logits_processors"))


def needs_whole_prompt(params: SamplingParams | None) -> bool:
    """Whether the engine must compute every prompt token itself, as for prompt logprobs."""
    # A pooling request has no sampling parameters.
    return params is None or not _changed(params) <= _SAFE_TO_PULL


def can_continue(config: VllmConfig, params: SamplingParams) -> bool:
    """Whether this engine may take a stream's tokens so far as a part of its prompt."""
    changed = _changed(params)
    if not params.temperature:
        changed.discard("seed")
    if not (params.extra_args or {}).keys() - {TRANSFER}:  # The engine never gets a client's.
        changed.discard("extra_args")
    return changed <= _SAFE_TO_CONTINUE and samples_plainly(config)


def samples_plainly(config: VllmConfig) -> bool:
    """Whether a request's parameters are all that decides how this engine samples."""
    has_processors = config.model_config.logits_processors or _HAS_PROCESSOR_PLUGINS
    return not has_processors and getattr(config, "watermark_config", None) is None


def _changed(params: SamplingParams) -> set[str]:
    return set(itertools.compress(_OPTIONS, map(operator.ne, _values(params), _DEFAULT_VALUES)))
