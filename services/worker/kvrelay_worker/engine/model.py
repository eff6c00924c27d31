"""Reads vLLM's configuration: which model this is, and whether its KV can be handed off."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, MLAAttentionSpec

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import ModelIdentity
from kvrelay_worker.identity import config_digest, weights_digest

log = logging.getLogger(__name__)

_PARALLELISMS = (
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)


def check_supported(config: VllmConfig, cache_config: KVCacheConfig) -> None:
    """Refuses, by name, whatever would need more than a copy of whole blocks."""
    for name in _PARALLELISMS:
        if getattr(config.parallel_config, name, 1) > 1:
            raise SetupError(f"--{name.replace('_', '-')} above 1 is not supported")
    if config.speculative_config is not None:
        raise SetupError("--speculative-config is not supported")
    if config.model_config.runner_type != "generate":
        raise SetupError("only models that generate text are supported")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise SetupError("--calculate-kv-scales is not supported: each worker's would differ")
    if isinstance(config.additional_config, dict) and config.additional_config.get("enable_kv_nz"):
        raise SetupError("enable_kv_nz is not supported: decode's blocks would need converting")
    for spec in layer_specs(cache_config).values():
        if not isinstance(spec, FullAttentionSpec | MLAAttentionSpec):
            raise SetupError(f"a KV cache of kind {type(spec).__name__} is not supported")
        if getattr(spec, "non_causal", False):
            raise SetupError("models with non-causal attention are not supported")
    if len(cache_config.kv_cache_groups) != 1:
        raise SetupError("models with several KV cache groups are not supported")


def layer_specs(cache_config: KVCacheConfig) -> dict[str, Any]:
    return {
        name: getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
        for group in cache_config.kv_cache_groups
        for name in group.layer_names
    }


def model_identity(config: VllmConfig) -> ModelIdentity:
    model = config.model_config
    settings = model.hf_config.to_dict()
    if "longrope" in str(settings):
        # vLLM picks this kind of rotary embedding's factors by the length limit.
        settings["max_model_len"] = model.max_model_len
    return ModelIdentity(
        weights=_weights(config),
        config=config_digest(settings),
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
