"""Reads vLLM's configuration: which model this is, and whether its KV can be handed off."""

import logging
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import ModelIdentity
from kvrelay_worker.kv.identity import config_digest, weights_digest
from kvrelay_worker.vllm_versions import Keeps, cache_groups

log = logging.getLogger(__name__)

_CONTEXT_PARALLELISMS = ("decode_context_parallel_size", "prefill_context_parallel_size")
# Speculation whose drafts come from the text alone, so that only decode needs the setting.
_WITHOUT_KV = ("ngram",)
# Speculation whose drafter keeps KV in the cache, so that both workers need the setting.
_WITH_KV = ("draft_model", "eagle")


def check_supported(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    """Raises SetupError, naming the feature, if a handoff would need more than a copy of blocks."""
    parallel = config.parallel_config
    for name in *_CONTEXT_PARALLELISMS, "nnodes":
        if getattr(parallel, name, 1) > 1:
            raise SetupError(f"--{name.replace('_', '-')} above 1 is not supported")
    if parallel.data_parallel_size_local < parallel.data_parallel_size:
        raise SetupError(
            "--data-parallel-size-local is not supported: run a worker on each machine"
        )
    speculation = config.speculative_config
    if speculation and speculation.method not in (*_WITHOUT_KV, *_WITH_KV):
        raise SetupError(
            f"--speculative-config with the method {speculation.method} is not supported"
        )
    if config.model_config.runner_type != "generate":
        raise SetupError("only models that generate text are supported")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise SetupError("--calculate-kv-scales is not supported: each worker's would differ")
    if isinstance(config.additional_config, dict) and config.additional_config.get("enable_kv_nz"):
        raise SetupError("enable_kv_nz is not supported: decode's blocks would need converting")
    for group in cache_groups(cache_config):
        if group.keeps is None:
            raise SetupError(f"a KV cache of kind {group.kind} is not supported")
        causal = getattr(config.model_config.hf_config, "is_causal", True)
        if not causal or any(getattr(spec, "non_causal", False) for spec in group.specs.values()):
            raise SetupError("models with non-causal attention are not supported")
        if group.keeps is Keeps.RECURRENT_STATE and config.cache_config.enable_prefix_caching:
            # A pull brings only the last state, and none of the checkpoints that are cached.
            raise SetupError("models with Mamba layers need --no-enable-prefix-caching")
        if speculation and group.keeps is Keeps.RECURRENT_STATE:
            raise SetupError("--speculative-config is not supported for models with Mamba layers")


def speculative_method(config: VllmConfig) -> str:
    """The method of speculation if its drafter keeps KV in the cache, and otherwise empty."""
    method = config.speculative_config and config.speculative_config.method
    return method if method in _WITH_KV else ""


def must_stop_short(cache_config: KVCacheConfig) -> bool:
    """Whether prefill must leave out the prompt's last token, which decode computes again.

    Computing it would move a sliding window on, or overwrite a Mamba state, that decode needs.
    """
    return any(group.keeps is not Keeps.ALL for group in cache_groups(cache_config))


def loaded_config_digest(config: VllmConfig) -> str:
    """A digest of the model's configuration. Call it in a rank, where loading may change that."""
    model = config.model_config
    settings = model.hf_config.to_dict()
    if "longrope" in str(settings):
        # vLLM picks this kind of rotary embedding's factors by the length limit.
        settings["max_model_len"] = model.max_model_len
    return config_digest(settings)


def model_identity(config: VllmConfig, loaded_config: str) -> ModelIdentity:
    model = config.model_config
    return ModelIdentity(
        weights=_weights(config),
        config=loaded_config,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization or "",
    )


def _weights(config: VllmConfig) -> str:
    model = config.model_config
    if config.load_config.load_format == "dummy":
        return config_digest({"random weights": model.seed})
    source = getattr(model, "model_weights", "") or model.model
    path = Path(source) if Path(source).exists() else _hub_snapshot(config, source)
    if path and (digest := weights_digest(path)):
        return digest
    log.warning("found no weight files for %s, so only its name and revision identify it", source)
    return config_digest({"name": source, "revision": model.revision})


def _hub_snapshot(config: VllmConfig, repository: str) -> Path | None:
    # vLLM pins the revision to a commit at start-up, and keeps the commit in `resolved`.
    revision = getattr(config.model_config.revision, "resolved", config.model_config.revision)
    # --download-dir moves the weights, but leaves config.json in the default cache.
    try:
        found = try_to_load_from_cache(repository, "config.json", revision=revision)
    except ValueError:
        return None  # Not a repository's name, but a URL.
    if not isinstance(found, str):
        return None
    snapshot = Path(found).parent.relative_to(constants.HF_HUB_CACHE)
    return Path(config.load_config.download_dir or constants.HF_HUB_CACHE) / snapshot
