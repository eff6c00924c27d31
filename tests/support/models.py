"""The models that engine tests run, and prompts for them."""

import functools

from tests.support.fleet import BLOCK_SIZE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_STORY = (
    "The lighthouse keeper kept a diary of every ship that passed the rocks. On Monday a red "
    "trawler went north with a cargo of salt. On Tuesday two ferries raced each other to the "
    "harbour, and the smaller one won. On Wednesday the fog was so thick that he saw nothing, "
    "and only heard a bell. On Thursday a yacht lost its mast, and he rowed out to help. "
)


@functools.cache
def _tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(SMOL)


def story(num_tokens, skip=0):
    """Token ids, so that a prompt can end exactly at a block's edge."""
    return _tokenizer().encode(_STORY * 8).ids[skip : skip + num_tokens]


def blocks_for(num_tokens):
    """Decode pulls all but the prompt's last token."""
    return -(-(num_tokens - 1) // BLOCK_SIZE)


def save_random_llama(folder):
    """Four KV heads, so that it splits over two ranks, which SmolLM2's three do not."""
    return _save_random(folder, "llama", num_attention_heads=4, num_key_value_heads=4)


def save_random_deepseek(folder):
    """MLA with DeepSeek-V2-Lite's sizes."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "v_head_dim": 128}
    mla = {
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
    }
    # As in the real model. With plain rotary embeddings, vLLM's CPU build disagrees with itself:
    # a token that it decodes differs from the same token prefilled.
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 256}
    rope |= {"factor": 4.0, "mscale": 0.707, "mscale_all_dim": 0.707}
    return _save_random(
        folder, "deepseek_v2", first_k_dense_replace=4, rope_parameters=rope, **heads, **mla
    )


def _save_random(folder, model_type, **fields):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type,
        vocab_size=49152,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        max_position_embeddings=1024,
        # With the usual small weights, the next token hardly depends on the KV.
        initializer_range=0.2,
        **fields,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder
