"""Reads and edits vLLM's command line without importing vLLM, which takes seconds."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from kvrelay.errors import SetupError

# For each flag's name, without its dashes, the words that follow it.
Values = dict[str, list[str]]


def take(flags: Sequence[str], names: Collection[str]) -> tuple[Values, list[str]]:
    """Splits the flags into those with these names and all the others.

    As in vLLM, a later value wins.
    """
    taken: Values = {}
    others: list[str] = []
    words = others  # Where the current flag's values go.
    for word in flags:
        if word.startswith("-") and not word[1:2].isdigit():
            name, has_value, value = word.lstrip("-").partition("=")
            name = name.replace("_", "-")
            if name in names:
                words = [value] if has_value else []
                taken[name] = words
                continue
            words = others
        words.append(word)
    return taken, others


def one_value(values: Values, name: str) -> str:
    """A flag's only value. Raises SetupError if it has none, or several."""
    if len(values[name]) != 1:
        raise SetupError(f"vLLM's --{name} takes one value, and has {len(values[name])}")
    return values[name][0]


def with_config(flags: Sequence[str]) -> list[str]:
    """Replaces --config with the flags that its file holds. They go first, so the others win."""
    taken, others = take(flags, ["config"])
    if not taken:
        return others
    path = Path(one_value(taken, "config"))
    try:
        with path.open("rb") as file:
            config = yaml.safe_load(file)
    except OSError as error:
        raise SetupError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise SetupError(f"--config {path} is not YAML: {error}") from None
    if not (config and isinstance(config, dict)):
        raise SetupError(f"--config {path} must have lines such as `max-model-len: 4096`")
    return [word for name, value in config.items() for word in _as_flag(name, value)] + others


def _as_flag(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield f"--{name}" if value else f"--no-{name}"
    elif isinstance(value, list):
        if value:
            yield f"--{name}"
            yield from map(_as_word, value)
    elif value is not None:
        yield f"--{name}={_as_word(value)}"


def _as_word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def take_model(model: str | None, flags: Sequence[str]) -> tuple[str | None, list[str]]:
    """Finds the model wherever `vllm serve` would: first, as --model, or in a --config file.

    Returns it and the other flags, with --config replaced by the flags in its file.
    """
    has_positional = bool(flags) and not flags[0].startswith("-")
    typed, others = take(["--model", *flags] if has_positional else flags, ["model"])
    if typed and model not in (None, one_value(typed, "model")):
        raise SetupError(f"the model is given twice: as {model}, and as {typed['model'][0]}")
    in_config, others = take(with_config(others), ["model"])
    if not model and (found := typed or in_config):
        model = one_value(found, "model")
    if model and _is_path(model) and not Path(model).exists():
        raise SetupError(
            f"cannot load {model}: there is no such folder as {Path(model).absolute()}. Give the"
            " folder that has the model's config.json, or a hub's name such as Qwen/Qwen3-8B"
        )
    return model, others


def _is_path(model: str) -> bool:
    """Whether the model is a local path.

    A hub's name has at most one slash, unless it names a GGUF file in a repository.
    """
    is_deep = model.count("/") > 1 and "://" not in model and not model.endswith(".gguf")
    return is_deep or model.startswith(("/", ".", "~")) or model.endswith("/")
