"""Reads vLLM's configuration: which model this is, and whether its KV can be handed off."""

import re

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import ModelIdentity
from kvrelay_worker.ascend.decode_only import why_no_prefill
from kvrelay_worker.kv.identity import config_digest
from kvrelay_worker.vllm_groups import Group, Keeps, cache_groups

# Speculation whose drafter keeps no KV, so that only decode needs the setting.
_WITHOUT_KV = (
    *("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator"),
    *("single_forward", "double_forward"),
)
# Speculation whose drafter keeps KV in the cache, which moves with the model's.
_WITH_KV = ("draft_model", "eagle", "eagle3", "mtp", "dflash", "dspark")


def check_supported(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    """Raises SetupError, naming the feature, if a handoff would need more than a copy of blocks."""
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise SetupError("--prefill-context-parallel-size above 1 is not supported")
    speculation = config.speculative_config
    if speculation and speculation.method not in (*_WITHOUT_KV, *_WITH_KV):
        raise SetupError(
            f"--speculative-config with the method {speculation.method} is not supported"
        )
    if config.model_config.runner_type != "generate":
        raise SetupError("only models that generate text are supported")
    if config.model_config.enable_sleep_mode:
        raise SetupError(
            "--enable-sleep-mode is not supported: peers read the cache where it lies. "
            "For its allocator alone, pass --enable-cumem-allocator"
        )
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise SetupError("--calculate-kv-scales is not supported: each worker's would differ")
    if isinstance(config.additional_config, dict) and config.additional_config.get("enable_kv_nz"):
        raise SetupError("enable_kv_nz is not supported: decode's blocks would need converting")
    why = why_no_prefill(config)
    if why and config.kv_transfer_config.kv_load_failure_policy != "fail":
        raise SetupError(f"kv_load_failure_policy must be fail, since {why}")
    for group in cache_groups(config, cache_config):
        if group.keeps is None:
            raise SetupError(f"a KV cache of kind {group.kind} is not supported")
        causal = getattr(config.model_config.hf_config, "is_causal", True)
        if not causal or any(getattr(spec, "non_causal", False) for spec in group.specs.values()):
            raise SetupError("models with non-causal attention are not supported")


def speculative_method(config: VllmConfig) -> str:
    """The method of speculation if its drafter keeps KV in the cache, and otherwise empty."""
    method = config.speculative_config and config.speculative_config.method
    return method if method in _WITH_KV else ""


def is_drafters(config: VllmConfig, layer_name: str) -> bool:
    """Whether a layer belongs to the drafter of speculative decoding.

    vLLM tells only by the name. A wrong guess keeps two workers from pairing, and no more.
    """
    number = re.search(r"layers\.(\d+)", layer_name)
    is_extra = number and int(number[1]) >= config.model_config.get_total_num_hidden_layers()
    return bool(speculative_method(config) and (is_extra or re.search("draft|mtp", layer_name)))


def tokens_left_out(config: VllmConfig, groups: list[Group]) -> int:
    """How many of the prompt's last tokens prefill must not compute. Decode does that.

    Decode computes the last one in any case. Had prefill done so, it would have moved a window on,
    or overwritten a state, that decode needs. And a drafter that reads several tokens ahead would
    have filled its KV for the last few from guesses.
    """
    speculation = config.speculative_config
    if speculation and speculation.use_multi_module_mtp():
        return int(speculation.num_speculative_tokens - 1)
    return int(any(group.keeps is not Keeps.ALL for group in groups))


def has_unsettled_state(config: VllmConfig) -> bool:
    """Whether a running request's recurrent state is other than that after its latest token.

    A drafter's rejected tokens would be in it. Under ReplaySSM it lags, by a count that only the
    request's own engine knows.
    """
    return bool(config.speculative_config or config.cache_config.use_replayssm)


def layer_number(layer_name: str) -> int | None:
    """A layer's place in its model, if its name tells."""
    return next((int(word) for word in layer_name.split(".") if word.isdecimal()), None)


def total_kv_heads(config: VllmConfig, layer_name: str) -> int:
    """An attention layer's KV heads over all ranks. 0 if it is a drafter's with other ranks."""
    if not is_drafters(config, layer_name):
        return int(config.model_config.get_total_num_kv_heads())
    speculation = config.speculative_config
    ranks = speculation.draft_parallel_config.tensor_parallel_size
    is_alike = ranks == config.parallel_config.tensor_parallel_size
    return int(speculation.draft_model_config.get_total_num_kv_heads()) if is_alike else 0


def hands_out_idle_blocks(config: VllmConfig) -> bool:
    """Whether vLLM frees a block only once the device has done every step that used it.

    A consumer's scheduler does, going by each step's output. But a drafter may run after that, and
    other platforms bring schedulers of their own.
    """
    is_consumer = config.kv_transfer_config.is_kv_consumer
    return bool(is_consumer and current_platform.is_cuda_alike() and not config.speculative_config)


def loaded_config_digest(config: VllmConfig) -> str:
    """A digest of the model's configuration. Call it in a rank, where loading may change that."""
    model = config.model_config
    settings = model.hf_config.to_dict()
    if "longrope" in str(settings):
        # vLLM picks this kind of rotary embedding's factors by the length limit.
        settings["max_model_len"] = model.max_model_len
    return config_digest(settings)


def model_identity(config: VllmConfig, loaded_config: str, weights: list[str]) -> ModelIdentity:
    """All that must be equal in two workers' models. `weights` has each rank's digest."""
    model = config.model_config
    return ModelIdentity(
        weights=weights[0] if len(set(weights)) == 1 else config_digest({"ranks": weights}),
        config=loaded_config,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization or "",
    )
