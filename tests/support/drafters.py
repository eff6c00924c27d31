"""Random models with drafters whose guesses are often right, and depend on the drafter's KV."""

import json

import torch
from safetensors.torch import load_file, save_file

from harness import models

_WIDTH = 128


def flags(config, depth):
    return ["--speculative-config", json.dumps(config | {"num_speculative_tokens": depth})]


def _edit(folder, change, **fields):
    weights = change(load_file(folder / "model.safetensors"))
    save_file({name: w.clone() for name, w in weights.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _with_two_words(weights):
    """Only two tokens can be the likeliest, so even a random drafter is right half the time."""
    head = weights["lm_head.weight"]
    word = head[300].clone()
    head.zero_()
    head[300], head[301] = word, -word
    return weights


def _layer(weights, number, new_prefix):
    prefix = f"model.layers.{number}."
    return {new_prefix + n.removeprefix(prefix): w for n, w in weights.items() if prefix in n}


def _joining(name, inputs):
    return {f"{name}.weight": 0.1 * torch.randn(_WIDTH, inputs * _WIDTH)}


def save_llama_with_eagle3(folder):
    """Returns the model and its --speculative-config. The head reads three of eight layers."""
    model, head = (models.save_random_llama(folder / name, layers=8) for name in ("model", "head"))

    def as_head(weights):
        layer = _layer(weights, 0, "midlayer.")
        for name in "qkv":  # These take a token's embedding and the hidden state side by side.
            layer |= _joining(f"midlayer.self_attn.{name}_proj", 2)
        norms = dict.fromkeys(["midlayer.hidden_norm.weight", "norm.weight"], torch.ones(_WIDTH))
        output = {"lm_head.weight": _with_two_words(weights)["lm_head.weight"]}
        return layer | norms | output | _joining("fc", 3)

    _edit(head, as_head, num_hidden_layers=1)
    return _edit(model, _with_two_words), {"method": "eagle3", "model": str(head)}


def save_deepseek_with_mtp(folder):
    def with_module(weights):
        weights, own = _with_two_words(weights), "model.layers.4."
        norms = (f"{own}{name}.weight" for name in ("enorm", "hnorm", "shared_head.norm"))
        module = _layer(weights, 3, own) | dict.fromkeys(norms, torch.ones(_WIDTH))
        module[f"{own}shared_head.head.weight"] = weights["lm_head.weight"]
        module[f"{own}embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        return weights | module | _joining(f"{own}eh_proj", 2)

    model = models.save_random_deepseek(folder / "model", "deepseek_v3")
    fields = {"num_nextn_predict_layers": 1, "first_k_dense_replace": 5}
    config = {"method": "mtp", "attention_backend": models.MLA_BACKEND}
    return _edit(model, with_module, **fields), config


def save_qwen_next_with_mtp(folder):
    def with_module(weights):
        norms = (f"mtp.{n}.weight" for n in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"))
        module = _layer(weights, 1, "mtp.layers.0.") | dict.fromkeys(norms, torch.zeros(_WIDTH))
        return _with_two_words(weights) | module | _joining("mtp.fc", 2)

    model = models.save_random_qwen_next(folder / "model")
    return _edit(model, with_module, num_nextn_predict_layers=1), {"method": "mtp"}
