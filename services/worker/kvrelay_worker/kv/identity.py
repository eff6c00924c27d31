"""Digests of the model, adapter and prompt, so that KV is never used with different ones."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from kvrelay.v1.fleet_pb2 import ModelIdentity
from kvrelay_worker.kv.file_digest import file_digest, remembered_digest

# Kinds of weight file. As in vLLM, only the first kind that a model has is used.
_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
# These say where a configuration came from, and change nothing that is computed.
_PROVENANCE_KEYS = {"_name_or_path", "_commit_hash", "transformers_version"}


def handoff_digest(
    model: ModelIdentity,
    token_ids: Sequence[int],
    cache_salt: str,
    adapter: str,
    media: Sequence[tuple[str, int, int]] = (),
) -> bytes:
    """`media` has each item's hash, offset and length. Two images can have the same tokens."""
    digest = hashlib.sha256()
    for part in (
        model.SerializeToString(deterministic=True),
        cache_salt.encode(errors="surrogatepass"),
        adapter.encode(),
        np.asarray(token_ids, "<u4").tobytes(),
        *(json.dumps(item).encode() for item in media),
    ):
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


def config_digest(config: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(_canonical(config), sort_keys=True).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(k): _canonical(v) for k, v in value.items() if k not in _PROVENANCE_KEYS}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def weights_digest(model_path: Path) -> str | None:
    """A digest of the weight files' contents, whatever their path. None if there are no files."""
    candidates = ([model_path],) if model_path.is_file() else map(model_path.glob, _WEIGHT_PATTERNS)
    files = next(filter(None, map(sorted, candidates)), None)
    if not files:
        return None
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256("".join(pool.map(remembered_digest, files)).encode()).hexdigest()


def adapter_digest(path: str) -> str:
    """A digest of a LoRA adapter's files, or `path` itself if it holds no such files here."""
    files = sorted(file for file in Path(path).glob("adapter_*") if file.is_file())
    return _files_digest(tuple((f, f.stat().st_mtime_ns) for f in files)) if files else path


@functools.lru_cache(maxsize=1024)
def _files_digest(files: tuple[tuple[Path, int], ...]) -> str:
    return hashlib.sha256("".join(file_digest(path) for path, _ in files).encode()).hexdigest()
