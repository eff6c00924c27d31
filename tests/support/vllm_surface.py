"""Checks each vLLM name and signature that the adapter uses, against the vLLM that imports here.

Run as a program, it prints vLLM's version and then one line for each thing that is wrong.
"""

import importlib
import inspect
import pkgutil
import re

import vllm

import kvrelay_worker
from kvrelay_worker import vllm_groups, vllm_versions
from kvrelay_worker.engine import replay
from kvrelay_worker.engine.connector import KVRelayConnector
from tests.support import cache_fields, server_surface

CONNECTOR = "vllm.distributed.kv_transfer.kv_connector"
SPECS = "vllm.v1.kv_cache_interface"
MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
DETOKENIZER = "vllm.v1.engine.detokenizer:IncrementalDetokenizer"
ENGINE = "vllm.v1.engine.async_llm:AsyncLLM"
EXECUTOR = "vllm.v1.executor.multiproc_executor:MultiprocExecutor"
LOADERS = "vllm.model_executor.model_loader"
ENTRY = "vllm.entrypoints.launchers.api_server.entry"
# Imports are checked by importing. These are what the adapter then reads from vLLM's objects.
ATTRIBUTES = {
    "vllm.config:VllmConfig": "model_config cache_config parallel_config load_config"
    " speculative_config additional_config kv_transfer_config",
    "vllm.config:ModelConfig": "model hf_config max_model_len dtype quantization seed revision"
    " is_moe is_deepseek_mla logits_processors runner_type enable_sleep_mode"
    " served_model_name use_mla get_total_num_kv_heads get_total_num_hidden_layers",
    "vllm.config:CacheConfig": "block_size cache_dtype enable_prefix_caching num_gpu_blocks"
    " use_replayssm",
    "vllm.config:ParallelConfig": "tensor_parallel_size pipeline_parallel_size world_size nnodes"
    " data_parallel_size data_parallel_size_local data_parallel_rank_local"
    " cp_kv_cache_interleave_size data_parallel_master_ip data_parallel_rpc_port"
    " decode_context_parallel_size prefill_context_parallel_size",
    "vllm.config:LoadConfig": "load_format",
    "vllm.config:SpeculativeConfig": "method use_multi_module_mtp num_speculative_tokens"
    " draft_model_config draft_parallel_config",
    "vllm.config:KVTransferConfig": "kv_connector kv_role kv_port kv_connector_extra_config"
    " kv_connector_module_path kv_load_failure_policy",
    "vllm.engine.arg_utils:EngineArgs": "kv_cache_memory_bytes gpu_memory_utilization"
    " pipeline_parallel_size compilation_config enforce_eager served_model_name kv_transfer_config"
    " kv_offloading_size kv_offloading_backend nnodes node_rank master_addr master_port"
    " data_parallel_rank data_parallel_backend data_parallel_hybrid_lb data_parallel_external_lb"
    " data_parallel_multi_port_external_lb enable_sleep_mode enable_cumem_allocator",
    "vllm.v1.request:Request": "request_id prompt_token_ids _all_token_ids num_prompt_tokens"
    " num_computed_tokens num_preemptions max_tokens status cache_salt lora_request mm_features"
    " prompt_embeds sampling_params kv_transfer_params abort_immediately num_output_tokens"
    " structured_output_request block_hashes update_block_hashes all_token_ids num_tokens"
    " num_output_placeholders next_decode_eligible_step priority arrival_time",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "identifier mm_position",
    "vllm.renderers.base:BaseRenderer": "mm_processor_cache",
    "vllm.v1.request:RequestStatus": "FINISHED_LENGTH_CAPPED FINISHED_STOPPED FINISHED_ERROR",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "num_blocks kv_cache_groups",
    f"{SPECS}:AttentionSpec": "block_size real_page_size_bytes num_kv_heads",
    f"{SPECS}:MambaSpec": "real_page_size_bytes",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "block_pool get_computed_blocks free",
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "blocks get_block_ids",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_id block_hash ref_cnt is_null",
    "vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue": "num_free_blocks popleft prepend_n remove",
    "vllm.v1.core.block_pool:BlockPool": "num_gpu_blocks get_num_free_blocks blocks touch"
    " free_blocks free_block_queue",
    "vllm.v1.core.sched.output:SchedulerOutput": "num_scheduled_tokens preempted_req_ids",
    "vllm.v1.metrics.stats:RequestStateStats": "queued_ts scheduled_ts first_token_ts"
    " last_token_ts",
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses": "background_tasks",
    "vllm.v1.outputs:KVConnectorOutput": "finished_sending finished_recving"
    " kv_connector_worker_meta",
    "vllm.outputs:RequestOutput": "outputs prompt_token_ids num_cached_tokens kv_transfer_params"
    " prompt_logprobs finished metrics",
    "vllm.outputs:CompletionOutput": "index token_ids logprobs finish_reason stop_reason",
    "vllm.sampling_params:SamplingParams": "seed temperature max_tokens min_tokens output_kind"
    " n extra_args prompt_logprobs detokenize"
    " eos_token_id stop_token_ids structured_outputs",
    "vllm.lora.request:LoRARequest": "lora_name lora_path",
    "vllm.v1.engine.async_llm:AsyncLLM": "errored vllm_config model_config get_supported_tasks"
    " renderer notify_kv_transfer_request_rejected input_processor engine_core"
    " get_num_unfinished_requests get_num_queued_tokens",
    "vllm.config:MultiModalConfig": "enable_mm_embeds",
    "vllm.v1.engine:EngineCoreRequest": "sampling_params abort_immediately",
    f"{LOADERS}.base_loader:BaseModelLoader": "load_model load_weights",
    f"{LOADERS}.default_loader:DefaultModelLoader": "_prepare_weights",
    "vllm.config:SchedulerConfig": "max_num_seqs get_scheduler_cls policy enable_chunked_prefill"
    " long_prefill_token_threshold disable_chunked_mm_input",
    "vllm.v1.core.sched.scheduler:Scheduler": "schedule update_from_output get_kv_connector"
    " get_request_counts max_num_scheduled_tokens num_spec_tokens current_step running waiting"
    " requests kv_cache_manager block_size has_requests",
    "vllm.v1.core.sched.request_queue:FCFSRequestQueue": "remove_requests prepend_request",
    f"{CONNECTOR}.v1.base:KVConnectorBase_V1": "_kv_cache_manager _kv_cache_config _vllm_config"
    " _kv_transfer_config _get_connector_metadata has_connector_metadata",
}
OTHER_KINDS = "SlidingWindow", "Mamba", "CircularBuffer"
# Older releases never call these.
NEW_HOOKS = {
    *("kv_cache_access", "supports_sleep_mode", "supports_transfer_polling", "may_load_async"),
    "get_loaded_kv_cache_group_ids",
}
# kvrelay calls these itself.
OWN_HOOKS = {"pace"}
if hasattr(importlib.import_module(SPECS), "KVCacheGroup"):
    ATTRIBUTES[f"{SPECS}:KVCacheGroup"] = "manager_cls block_size kv_cache_specs"
    ATTRIBUTES["vllm.v1.request:Request"] += " prefix_cache_hit_limit"
    KINDS = [f"{MANAGERS}:{name}Manager" for name in ("FullAttention", *OTHER_KINDS)]
else:
    ATTRIBUTES["vllm.v1.worker.cpu_model_runner:CPUModelRunner"] = (
        "sample_tokens input_batch discard_request_mask"
    )
    ATTRIBUTES[f"{SPECS}:KVCacheGroupSpec"] = "layer_names kv_cache_spec"
    ATTRIBUTES["vllm.v1.request:Request"] += " skip_reading_prefix_cache"
    KINDS = [f"{SPECS}:{name}Spec" for name in ("MLAAttention", *OTHER_KINDS)]
# Each call's count of positional arguments, `self` included, and its keywords.
CALLS = {
    f"{ENTRY}:build_async_engine_client": (1, ""),
    f"{ENTRY}:build_app": (3, ""),
    f"{ENTRY}:init_app_state": (4, ""),
    f"{ENGINE}.generate": (3, "request_id priority lora_request data_parallel_rank"),
    f"{ENGINE}.check_admission": (2, ""),
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs": (
        4,
        "supported_tasks lora_request priority data_parallel_rank",
    ),
    f"{ENGINE}.add_lora": (2, ""),
    "vllm.v1.structured_output:StructuredOutputManager": (1, ""),
    "vllm.v1.structured_output:StructuredOutputManager.accept_tokens": (3, ""),
    "vllm.v1.structured_output.request:StructuredOutputRequest": (1, "reasoning_ended"),
    f"{LOADERS}.base_loader:BaseModelLoader.load_model": (1, "vllm_config model_config"),
    "vllm.outputs:RequestOutput": (6, ""),
    "vllm.outputs:CompletionOutput": (5, ""),
    f"{DETOKENIZER}.from_new_request": (2, ""),
    f"{DETOKENIZER}.update": (3, ""),
    f"{DETOKENIZER}.get_next_output_text": (3, ""),
    "vllm.v1.core.kv_cache_manager:KVCacheManager.get_block_ids": (2, ""),
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks.get_block_ids": (1, ""),
    "vllm.engine.arg_utils:AsyncEngineArgs.create_engine_config": (2, "headless"),
    EXECUTOR: (1, "monitor_workers"),
    f"{EXECUTOR}.start_worker_monitor": (1, "inline"),
    "vllm.multimodal.cache:MultiModalProcessorOnlyCache": (1, ""),
    "vllm.v1.serial_utils:MsgpackDecoder": (1, "share_mem"),
    "vllm.tool_parsers:ToolParserManager.import_tool_parser": (1, ""),
    "vllm.reasoning:ReasoningParserManager.import_reasoning_parser": (1, ""),
    "vllm.entrypoints.serve.exception_handling.error_response:create_error_response": (1, ""),
    f"{CONNECTOR}.factory:KVConnectorFactory.register_connector": (3, ""),
    f"{CONNECTOR}.utils:get_current_attn_backends": (1, ""),
    f"{CONNECTOR}.v1.base:KVConnectorBase_V1": (3, ""),
    f"{CONNECTOR}.v1.base:KVConnectorTransferResults": (
        0,
        "finished_sending finished_recving failed_recving",
    ),
}


def has_attribute(kind, name):
    sources = (
        inspect.getsource(base) for base in kind.__mro__ if base.__module__.startswith("vllm")
    )
    return hasattr(kind, name) or any(
        re.search(rf"(self\.|^    ){name}\b ?[:=]", s, re.M) for s in sources
    )


def problems():
    for module in pkgutil.walk_packages(kvrelay_worker.__path__, "kvrelay_worker."):
        importlib.import_module(module.name)
    for path, names in ATTRIBUTES.items():
        kind = pkgutil.resolve_name(path)
        yield from (
            f"{path} has no {name}" for name in names.split() if not has_attribute(kind, name)
        )
    calls = {path: (pkgutil.resolve_name(path), *use) for path, use in CALLS.items()}
    for name in "make_arg_parser", "validate_parsed_serve_args":
        calls[name] = getattr(vllm_versions.cli_args(), name), 1, ""
    for path, (function, count, keywords) in calls.items():
        try:
            inspect.signature(function).bind(*[None] * count, **dict.fromkeys(keywords.split()))
        except TypeError as error:
            yield f"{path}: {error}"
    if [vllm_groups.keeps_of(pkgutil.resolve_name(k)) for k in KINDS] != list(vllm_groups.Keeps):
        yield "the kinds of cache are not told apart"
    admission = inspect.getsource(pkgutil.resolve_name(f"{ENGINE}.check_admission"))
    for count in "get_num_unfinished_requests", "get_num_queued_tokens":
        if f"self.{count}()" not in admission:
            yield f"check_admission does not call {count}"
    yield from (f"a replay has no {name}" for name in replay._OnlyThese.__abstractmethods__)
    yield from hook_problems()
    yield from server_surface.problems()
    yield from cache_fields.problems()


def hook_problems():
    yield from (f"{name} is not implemented" for name in KVRelayConnector.__abstractmethods__)
    for name, ours in vars(KVRelayConnector).items():
        if name.startswith("_"):
            continue
        theirs = next((vars(b)[name] for b in KVRelayConnector.__bases__ if name in vars(b)), None)
        if name == "kv_cache_access" and theirs:
            vllm_versions.registering_access()
        if name in OWN_HOOKS:
            continue
        if theirs is None:
            if name not in NEW_HOOKS or vllm.__version__.startswith("0.36"):
                yield f"vLLM has no hook {name}"
        elif type(theirs) is not type(ours):
            yield f"the hook {name} is a {type(theirs).__name__}"
        elif not isinstance(ours, property):
            ours, theirs = inspect.unwrap(ours), inspect.unwrap(theirs)
            names = [
                p.name
                for p in inspect.signature(theirs).parameters.values()
                if p.kind != p.VAR_KEYWORD
            ]
            try:
                inspect.signature(ours).bind(*names)
            except TypeError as error:
                yield f"the hook {name}: {error}"


if __name__ == "__main__":
    print("vLLM", vllm.__version__, *problems(), sep="\n")
