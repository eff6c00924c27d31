"""What differs between the releases of vLLM that kvrelay supports, or is private to vLLM."""

import importlib
import importlib.util
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import vllm
from vllm.multimodal.cache import MultiModalProcessorOnlyCache
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.request import Request

OLDEST, NEWEST = (0, 30), (0, 35)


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
    """Memory that NIXL can register, and that a peer on this host can map over NVLink."""
    access = importlib.import_module("vllm.config.kv_transfer").KVCacheAccess
    return access.REGISTERS | access.EXPORTS_FABRIC


def returns_routed_experts(config: Any) -> bool:
    """The flag is in the model's configuration up to 0.30, and in one of its own after."""
    home = getattr(config, "aux_output_config", config.model_config)
    return bool(home.enable_return_routed_experts)


def shorten_prompt(request: Request, num_tokens: int) -> None:
    """Call it before the request is first scheduled. vLLM has no hook for this."""
    # Not in place: offline, the caller owns the list.
    request.prompt_token_ids = request.prompt_token_ids[:num_tokens]
    del request._all_token_ids[num_tokens:]
    request.num_prompt_tokens, request.max_tokens = num_tokens, 1
    request.block_hashes.clear()  # The last ones may cover dropped tokens.
    request.update_block_hashes()


def extend_prompt(request: Request) -> Callable[[int], None]:
    """Adds a token that is not known yet, and returns the function that fills it in.

    Call it before vLLM first schedules the request, so that it sets a block aside for that token
    too. Call the function before the request first runs. vLLM has no hook for this.
    """
    place, num_hashes = request.num_prompt_tokens, len(request.block_hashes)

    def fill_in(token_id: int) -> None:
        for token_ids in request.prompt_token_ids, request._all_token_ids:
            del token_ids[place:]
            token_ids.append(token_id)
        del request.block_hashes[num_hashes:]
        request.update_block_hashes()

    request.num_prompt_tokens += 1
    fill_in(request.prompt_token_ids[-1])
    return fill_in


def allow_loads(request: Request) -> None:
    """For one that wants its prompt's logprobs, vLLM would pass over a connector's load."""
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = None
    else:
        request.skip_reading_prefix_cache = False


def take_back_blocks(manager: Any, request: Request) -> None:
    """Preempts a request whose pull has ended and that has yet to run, which vLLM never does."""
    manager.free(request)
    request.num_computed_tokens = 0


def keep_media_in_front_end(engine: Any) -> None:
    """vLLM's front end forgets an item that it has sent to its engine, but prefill needs it too."""
    renderer = engine.renderer
    if renderer.mm_processor_cache is not None:
        cache = MultiModalProcessorOnlyCache(engine.model_config)
        if hasattr(renderer, "_mm_processor_cache"):
            renderer._mm_processor_cache = cache
        else:
            renderer.mm_processor.cache = cache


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


def configure_logging(args: Namespace) -> None:
    """Applies --log-level and the like, which vLLM 0.30 does not have."""
    if configure := getattr(vllm.logger, "configure_logging_from_args", None):
        configure(args)
