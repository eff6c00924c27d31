"""Finds the weights of an attached server, which tells only their folder or their name on a hub."""

import math
import os
from pathlib import Path

from kvrelay.errors import SetupError
from kvrelay_worker.kv.file_digest import stamp_of
from kvrelay_worker.kv.identity import weights_digest

# Kinds of weight file. As in vLLM, only the first kind that a model has is used.
_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
# Linux tells the start of a process only to about a second.
_START_SLACK_S = 2


def digest_of(model: str, server_started_s: float = math.inf) -> str:
    """A digest of a model's weight files and config.json.

    Raises SetupError unless there is just one set of them, unchanged since the server started.
    """
    found = [(folder, files) for folder in _folders(model) if (files := _weight_files(folder))]
    if len(found) != 1:
        raise SetupError(
            f"found {'several revisions' if found else 'no weight files'} of {model} here, and"
            " workers never pair by a name alone; give the folder that the server loaded, as in"
            " `kvrelay worker FOLDER --attach URL`"
        )
    ((folder, files),) = found
    stamps = {path: stamp_of(path) for path in (*files, *folder.glob("config.json"))}
    for path in stamps:
        # The server fills a hub's cache itself, after it has started.
        is_download = path.resolve().parent.name == "blobs"
        if path.stat().st_ctime > server_started_s + _START_SLACK_S and not is_download:
            raise SetupError(f"{path} has changed since the server started; restart the server")
    return weights_digest(stamps)


def _folders(model: str) -> list[Path]:
    if Path(model).is_dir():
        return [Path(model)]
    home = os.environ.get("HF_HOME") or "~/.cache/huggingface"
    hub = Path(os.path.expanduser(os.environ.get("HF_HUB_CACHE") or f"{home}/hub"))  # noqa: PTH111
    return list((hub / f"models--{model.replace('/', '--')}").glob("snapshots/*"))


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (list(folder.glob(pattern)) for pattern in _PATTERNS)), [])
