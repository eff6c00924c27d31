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


def save_random_llama(folder, seed=0):
    """Four KV heads, so that it splits over two ranks, which SmolLM2's three do not."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=1024,
        # With the usual small weights, the next token hardly depends on the KV.
        initializer_range=0.2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder
