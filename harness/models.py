"""The models that engine tests run, and prompts for them."""

import copy
import functools
import itertools
import json
import pydoc_data.topics

from harness.fleet import BLOCK_SIZE
from kvrelay.default_model import DEFAULT_MODEL, DEFAULT_MODEL_REVISION

SMOL = DEFAULT_MODEL
# On a CPU with AMX, vLLM would choose an MLA backend that has no float32. Other models ignore this.
MLA_BACKEND = "CPU_MLA"
MLA_FLAGS = ["--attention-backend", MLA_BACKEND]

_GROUPED_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_WINDOWS_IN_TURN = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_VOCABULARY_SIZE = 2048
# Only of words so common that SmolLM2's ids for them lie within the random models' vocabulary.
_STORY = (
    "The old man had a small place by the water. He would get up at first light, look at the "
    "land, and see who had come to the area that day. One year, two children found his book, and "
    "read it all. They did not know what to make of it, so they made their way to his home. The "
    "man was very good to them, and he let each child take a few things back to school. "
)
_CHAT_TEMPLATE = (
    "<|im_start|>system\nYou answer questions about the weather.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def _story_ids():
    from tokenizers import Tokenizer

    ids = Tokenizer.from_pretrained(SMOL, DEFAULT_MODEL_REVISION).encode(_STORY * 8).ids
    assert max(ids) < _VOCABULARY_SIZE
    return ids


@functools.cache
def _small_tokenizer():
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained, special = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    # Some English that every Python has.
    texts = [_STORY, *pydoc_data.topics.topics.values()]
    trained.train_from_iterator(
        texts, _VOCABULARY_SIZE, special_tokens=special, show_progress=False
    )
    assert trained.get_vocab_size() == _VOCABULARY_SIZE
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(trained.to_str()),
        eos_token=special[2],
        chat_template=_CHAT_TEMPLATE,
    )


def story(num_tokens, skip=0):
    """Token ids, valid in every model here, so that a prompt can end exactly at a block's edge."""
    return _story_ids()[skip : skip + num_tokens]


def blocks_for(num_tokens):
    """Decode pulls all but the prompt's last token."""
    return -(-(num_tokens - 1) // BLOCK_SIZE)


def save_random_llama(folder, layers=4):
    """Four KV heads, so that it splits over two ranks, which SmolLM2's three do not."""
    return _save_random(
        folder, "llama", num_attention_heads=4, num_key_value_heads=4, num_hidden_layers=layers
    )


def save_random_llama_with_large_kv(folder):
    """128 KiB a token in float32, as a model of 8 billion weights has in bfloat16.

    It is for benchmarks, so it has a real vocabulary.
    """
    from transformers import AutoTokenizer

    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    sizes = {"num_hidden_layers": 16, "max_position_embeddings": 8192, "vocab_size": 49152}
    _save_random(folder, "llama", **sizes, **heads)
    AutoTokenizer.from_pretrained(SMOL, revision=DEFAULT_MODEL_REVISION).save_pretrained(folder)
    return folder


def save_random_llama_for_long_prompts(folder):
    """One layer of one head, so that a CPU computes 100,000 tokens in seconds."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 1 << 17}
    return _save_random(folder, "llama", **sizes, **heads)


def save_random_llama_with_one_kv_head(folder):
    return _save_random(folder, "llama", num_attention_heads=4, num_key_value_heads=1)


def save_random_mistral(folder):
    return _save_random(folder, "mistral", **_GROUPED_HEADS, sliding_window=64)


def save_random_gemma(folder, model_type="gemma2"):
    """Window and full layers in turn. With larger embeddings, it only repeats its last token."""
    fields = {"sliding_window": 64, "query_pre_attn_scalar": 32, "embedding_scale": 0.05}
    return _save_random(folder, model_type, **_GROUPED_HEADS, **_WINDOWS_IN_TURN, **fields)


def save_random_gpt_oss(folder):
    """Window and full layers in turn, with attention sinks."""
    fields = {"sliding_window": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    return _save_random(folder, "gpt_oss", **_GROUPED_HEADS, **_WINDOWS_IN_TURN, **fields)


def save_random_llama4(folder):
    """Three layers of chunked local attention, and one full one. No experts."""
    fields = {"attention_chunk_size": 128, "intermediate_size_mlp": 256, "moe_layers": []}
    return _save_random(
        folder, "llama4_text", **_GROUPED_HEADS, **fields, interleave_moe_layer_step=9
    )


def save_random_qwen_moe(folder):
    experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return _save_random(folder, "qwen3_moe", **_GROUPED_HEADS, **experts, num_hidden_layers=2)


def save_random_qwen_next(folder):
    """Linear and full attention in turn. vLLM's CPU kernels want linear heads of 128."""
    fields = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
    fields |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    fields |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return _save_random(folder, "qwen3_next", **fields, shared_expert_intermediate_size=128)


def save_random_hybrid(folder):
    """Mamba 2 and attention in turn."""
    mamba = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
    fields = {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0}
    fields |= {"shared_intermediate_size": 256, "position_embedding_type": "rope"}
    return _save_random(folder, "granitemoehybrid", **_GROUPED_HEADS, **mamba, **fields)


def save_random_eagle(folder):
    """An EAGLE head for the random Llama: one layer, behind a projection."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(save_random_llama(folder) / "model.safetensors")
    kept = (
        "model.embed_tokens",
        "model.layers.0.self_attn",
        "model.layers.0.mlp",
        "model.layers.0.post",
    )
    head = {name.removeprefix("model."): w for name, w in weights.items() if name.startswith(kept)}
    save_file(head | {"fc.weight": 0.1 * torch.randn(128, 256)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_random_adapter(folder, seed):
    """A LoRA for the random Llama, which changes its keys and values."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    targets, weights = ["k_proj", "v_proj"], {}
    for layer, target in itertools.product(range(4), targets):
        name = f"base_model.model.model.layers.{layer}.self_attn.{target}"
        weights[f"{name}.lora_A.weight"] = 0.2 * torch.randn(8, 128)
        weights[f"{name}.lora_B.weight"] = 0.2 * torch.randn(128, 8)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_random_deepseek(folder, model_type="deepseek_v2"):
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
        folder, model_type, first_k_dense_replace=4, rope_parameters=rope, **heads, **mla
    )


def _save_random(folder, model_type, embedding_scale=1, **fields):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type,
        hidden_size=128,
        intermediate_size=256,
        # With the usual small weights, the next token hardly depends on the KV.
        initializer_range=0.2,
        **{"vocab_size": _VOCABULARY_SIZE, "num_hidden_layers": 4, "max_position_embeddings": 1024}
        | fields,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.get_input_embeddings().weight.data *= embedding_scale
    model.save_pretrained(folder)
    _small_tokenizer().save_pretrained(folder)
    return folder


def save_thinking_tokenizer(model, folder):
    """The model's tokenizer, with two of its special tokens made into those of reasoning.

    An answer begins with reasoning only if the template is given `think`. The two are no longer
    special: vLLM leaves a special token out of the text, so half a character that the reasoning
    ended in would come out after it, at the start of the answer.
    """
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    revision = DEFAULT_MODEL_REVISION if model == SMOL else None
    original = AutoTokenizer.from_pretrained(model, revision=revision)
    text = original.backend_tokenizer.to_str().replace("<|endoftext|>", "<think>")
    definition = json.loads(text.replace("<|im_start|>", "</think>"))
    for token in definition["added_tokens"]:
        token["special"] &= token["content"] not in ("<think>", "</think>")
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(definition)),
        eos_token=original.eos_token,
        chat_template=(
            "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
            "assistant\n<think>{% if not think %}</think>{% endif %}"
        ),
    ).save_pretrained(folder)
    return folder


def save_random_idefics(folder, has_windows=False):
    """A model that takes images, each as 64 tokens. Most others need torchvision."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = copy.deepcopy(_small_tokenizer())
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], True)
    size = {"longest_edge": 64}
    images = transformers.Idefics3ImageProcessorPil(
        size=size, max_image_size=size, do_image_splitting=False
    )
    processor = transformers.Idefics3Processor(images, tokenizer, 64, chat_template=_CHAT_TEMPLATE)
    processor.save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.2}
    text = {"model_type": "llama", "vocab_size": len(tokenizer)} | sizes
    if has_windows:
        text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
    config = transformers.Idefics3Config(
        vision_config={"image_size": 64, "patch_size": 8} | sizes,
        text_config=text,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        scale_factor=1,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    return folder
