"""Accounts for every field of vLLM's cache descriptions, and of the settings behind them.

Each is compared before two workers pair, or is listed here with why it cannot change what their
cached bytes mean. A field that a new vLLM adds is neither, until someone has looked at it.
"""

import dataclasses
import importlib
import re

from vllm import config, envs
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvrelay_worker.vllm_rank import meaning

# kvrelay compares a spec's field unless it knows better. These are the ones that it means to.
COMPARED_IN_SPECS = """dtype dtypes shapes head_size head_size_v kv_quant_mode cache_dtype_str
    tokens_per_state num_head_slots state_content_bytes kv_head_major_slots alignment
    state_alignment model_version cache_role is_index_group_leader sliding_window rswa_window
    attention_chunk_size sink_len non_causal bounded_replay mamba_type num_heads tp_replicated
    max_tp_shards dcp_sharded component_specs num_kernel_states"""

DESCRIPTIONS = {
    "They hold the specs": """kv_cache_specs kv_cache_groups kv_cache_spec unprojected_specs spec
        pipeline_stages layer_names layers manager_config manager_cls params
        global_kv_cache_groups""",
    "The layout has them, from the groups or from the tensors' strides": """block_size
        kv_cache_layout kv_cache_tensors kv_tp_replicas dcp_sharded""",
    "Where a pool lies and how large it is": """num_blocks size offset layer_stride block_stride
        bytes_per_block""",
    "A cache that needs them is refused": """host_resident enable_kv_transfer role page_size
        blocks_per_request hisparse_host_num_blocks hisparse_host_block_stride
        hisparse_shared_host_pool""",
    "Which blocks the prefix cache keeps": """prefix_cache_retention_interval hash_block_size
        cache_hit_alignment_tokens needs_kv_cache_zeroing enable_prefix_caching
        same_step_hits prefill_chunk_alignment""",
    "A drafter decides only how good its drafts are": """is_eagle_group is_draft
        num_speculative_tokens num_lookahead_tokens max_in_flight_steps""",
    "It follows from swa_bounded_replay, which is compared": "rebuilt_by_replay",
}
SETTINGS = {
    "The identity has them, or their effect on the weights and the configuration": """model
        model_weights revision dtype quantization hf_config hf_text_config hf_config_path
        hf_overrides config_format disable_sliding_window max_model_len seed trust_remote_code
        word_embeddings_untied_by_checkpoint is_submodel_config multimodal_config""",
    "The layout has them, or their effect on the specs, the tensors and the backends": """block_size
        user_specified_block_size cache_dtype kv_cache_layout kv_cache_dtype_skip_layers
        sliding_window is_attention_free mamba_block_size user_specified_mamba_block_size
        mamba_cache_dtype mamba_ssm_cache_dtype mamba_page_size_padded skip_page_size_padded
        effective_attention_block_size use_replayssm replayssm_buffer_len use_kda_recoverssm
        backend model_impl VLLM_KV_CACHE_LAYOUT VLLM_SSM_CONV_STATE_LAYOUT VLLM_MLA_DISABLE
        VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE VLLM_ROCM_USE_AITER_MLA
        VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA""",
    "A worker that has them is refused": "runner convert hisparse_config enable_sleep_mode",
    "A handoff's digest has their effect on the tokens and the media": """tokenizer tokenizer_mode
        tokenizer_revision skip_tokenizer_init media_io_kwargs mm_hasher_algorithm
        interleave_mm_strings default_mm_loras io_processor_plugin""",
    "What a worker accepts, or what it makes of the logits": """allowed_local_media_path
        allowed_media_domains allow_deprecated_quantization enable_prompt_embeds enable_mm_embeds
        allow_missing_mm_embeddings language_model_only limit_per_prompt mm_encoder_only
        served_model_name generation_config override_generation_config logits_processors
        max_logprobs logprobs_mode use_fp64_gumbel masked_token_ids return_sampling_mask
        enable_return_routed_experts enable_trace_replay pooler_config spec_target_max_model_len
        max_lora_rank max_expert_lora_rank max_lora_cls_labels hf_token""",
    "Memory, and which blocks are kept": """gpu_memory_utilization num_gpu_blocks_override
        num_gpu_blocks num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency
        kv_cache_memory_bytes enable_extensible_kv_cache kv_offloading_size kv_offloading_backend
        enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval
        prefix_match_unit hash_block_size cache_hit_alignment_tokens mamba_cache_mode
        enable_mamba_shared_prefix_checkpoint enable_mamba_fine_grained_prefix_cache max_loras
        max_cpu_loras enable_cumem_allocator sleep_preserve_parameter_names sleep_mode_backend
        sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
        mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        mm_shm_cache_buffer_name mm_tensor_ipc mm_ipc_gpu_memory_gb skip_mm_profiling
        renderer_num_workers VLLM_CPU_KVCACHE_SPACE VLLM_USE_SIMPLE_KV_OFFLOAD
        VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES""",
    "Another kernel or split of the same sums, which at most rounds differently": """enforce_eager
        disable_cascade_attn kv_sharing_fast_prefill flash_attn_version use_trtllm_attention
        flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv mla_prefill_backend
        tq_max_kv_splits_for_cuda_graph disable_flashinfer_q_quantization trtllm_ragged_backend
        use_prefill_query_quantization minimax_m3_msa_decode_backend minimax_m3_indexer_cp
        indexer_decode_cp indexer_sparse_logits indexer_logits_dtype sparse_mla_force_mqa
        sparse_mla_prefill_workspace_factor sparse_mla_shard_q sparse_mla_shard_q_mode
        sparse_mla_shard_q_min_tokens flex_attn_block_m flex_attn_block_n flex_attn_q_block_size
        flex_attn_kv_block_size enable_stochastic_rounding stochastic_rounding_philox_rounds
        ssu_algorithm prefill_backend lora_dtype fully_sharded_loras specialize_active_lora
        split_k_reduction mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin VLLM_CPU_ATTN_SPLIT_KV
        VLLM_USE_DIRECT_DCP_KV_GATHER VLLM_ROCM_AITER_MLA_ASM_PADDING VLLM_ROCM_AITER_MLA_DCP_VERIFY
        VLLM_ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS flashinfer_paged_backend
        mm_encoder_fp8_scale_save_every_wrap""",
}
_CONFIGS = "Model", "Cache", "Attention", "Mamba", "LoRA", "MultiModal"


def _names(*texts):
    return {name for text in texts for name in text.split()}


def _unknown(kind, known):
    names = (field.name for field in dataclasses.fields(kind))
    return [f"{kind.__qualname__}.{n}" for n in names if n not in known and not n.startswith("_")]


def _descriptions():
    """vLLM 0.35 keeps part of what was in a spec in its manager's parameters."""
    yield from vars(kv_cache_interface).values()
    yield from (getattr(kind, "Params", None) for kind in vars(managers).values())


def unaccounted():
    described = _names(*DESCRIPTIONS.values(), COMPARED_IN_SPECS) | meaning.FREE_SPEC_FIELDS
    for kind in filter(dataclasses.is_dataclass, _descriptions()):
        if kind.__module__ in (kv_cache_interface.__name__, managers.__name__):
            yield from _unknown(kind, described)
    settings = _names(*SETTINGS.values(), *meaning.COMPARED_VARIABLES)
    settings = settings.union(*meaning.COMPARED_SETTINGS.values())
    for name in _CONFIGS:
        home = config if name != "Mamba" else importlib.import_module("vllm.config.mamba")
        yield from _unknown(getattr(home, f"{name}Config"), settings)
    of_caches = filter(re.compile("KV|SSM|MAMBA|MLA").search, envs.environment_variables)
    yield from (name for name in of_caches if name not in settings)


def problems():
    return [f"{name} is neither compared nor listed as harmless" for name in set(unaccounted())]
