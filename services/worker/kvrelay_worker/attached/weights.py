"""Finds the weights of an attached server, which tells only their folder or their name on a hub."""

import os
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay_worker.kv.file_digest import stamp_of
from kvrelay_worker.kv.identity import weights_digest

# Kinds of weight file. As in vLLM, only the first kind that a model has is used.
_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")


def digest_of(model: str) -> str:
    """Of the model's weight files and its config.json. Raises SetupError if they are not here."""
    found = [(folder, files) for folder in _folders(model) if (files := _weight_files(folder))]
    if len(found) != 1:
        raise SetupError(
            f"found {'several revisions' if found else 'no weight files'} of {model} here, and"
            " workers never pair by a name alone; give the folder that the server loaded, as in"
            " `kvrelay worker FOLDER --attach URL`"
        )
    ((folder, files),) = found
    return weights_digest({path: stamp_of(path) for path in (*files, *folder.glob("config.json"))})


def _folders(model: str) -> list[Path]:
    if Path(model).is_dir():
        return [Path(model)]
    home = os.environ.get("HF_HOME") or "~/.cache/huggingface"
    hub = Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{home}/hub"))  # noqa: PTH111
    return list((hub / f"models--{model.replace('/', '--')}").glob("snapshots/*"))


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (list(folder.glob(pattern)) for pattern in _PATTERNS)), [])
