"""What differs between the releases of vLLM that kvrelay supports, or is private to vLLM."""

import importlib
import importlib.util
import re
from argparse import Namespace
from dataclasses import dataclass
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import vllm
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

OLDEST, NEWEST = (0, 30), (0, 35)


class Keeps(Enum):
    """Which tokens' state a cache group keeps."""

    ALL = auto()
    WINDOW = auto()
    RECURRENT_STATE = auto()


@dataclass(frozen=True)
class Group:
    # vLLM's name for this kind of cache.
    kind: str
    # None for a kind that kvrelay does not know.
    keeps: Keeps | None
    block_size: int
    # Each layer's KVCacheSpec, by name.
    specs: dict[str, Any]


def cache_groups(cache_config: KVCacheConfig) -> list[Group]:
    """Describes vLLM's KV cache groups, from their specs (up to 0.32) or managers (in 0.35)."""
    groups = []
    for group in cache_config.kv_cache_groups:
        if hasattr(group, "manager_cls"):
            kind, block_size, specs = group.manager_cls, group.block_size, group.kv_cache_specs
        else:
            shared = group.kv_cache_spec
            own = getattr(shared, "kv_cache_specs", {})
            specs = {name: own.get(name, shared) for name in group.layer_names}
            kind, block_size = type(next(iter(own.values()), shared)), shared.block_size
        groups.append(Group(kind.__name__, _keeps(kind), block_size, dict(specs)))
    return groups


def _keeps(kind: type) -> Keeps | None:
    names = [re.sub("(Spec|Manager)$", "", base.__name__) for base in kind.__mro__]
    if "FullAttention" in names:
        return Keeps.ALL
    return {"SlidingWindow": Keeps.WINDOW, "Mamba": Keeps.RECURRENT_STATE}.get(names[0])


def warnings(version: str = vllm.__version__) -> list[str]:
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if OLDEST <= numbers <= NEWEST:
        return []
    return [f"vLLM {version} is untested: kvrelay supports 0.{OLDEST[1]} to 0.{NEWEST[1]}"]


def cli_args() -> Any:
    """The module with the server's argument parser, which 0.35 has moved."""
    old, new = "vllm.entrypoints.launchers.cli_args", "vllm.entrypoints.common.cli_args"
    return importlib.import_module(old if importlib.util.find_spec(old) else new)


def validate_server_args(args: Namespace) -> None:
    home = cli_args()
    if not hasattr(home, "validate_api_server_args"):
        home = importlib.import_module("vllm.entrypoints.launchers.launcher")
    home.validate_api_server_args(args)


def registering_access() -> Any:
    return importlib.import_module("vllm.config.kv_transfer").KVCacheAccess.REGISTERS


def returns_routed_experts(config: Any) -> bool:
    """The flag is in the model's configuration up to 0.30, and in one of its own after."""
    home = getattr(config, "aux_output_config", config.model_config)
    return bool(home.enable_return_routed_experts)


def drop_last_prompt_token(request: Request) -> None:
    """Shortens a prompt before its request is first scheduled. vLLM has no hook for this."""
    request.prompt_token_ids = request.prompt_token_ids[:-1]  # Offline, the caller owns the list.
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.max_tokens = 1


def new_detokenizer(engine: Any, prompt: Any, params: SamplingParams) -> Any:
    """A detokenizer like the one that the engine would make for this prompt."""
    request = SimpleNamespace(
        request_id="resumed",
        sampling_params=params,
        prompt_token_ids=prompt.get("prompt_token_ids"),
        prompt_embeds=prompt.get("prompt_embeds"),
    )
    tokenizer = engine.renderer.tokenizer if params.detokenize else None
    return IncrementalDetokenizer.from_new_request(tokenizer, request)
