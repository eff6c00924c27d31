"""Digests of the model, adapter and prompt, so that KV is never used with different ones."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from kvrelay.errors import SetupError
from kvrelay.v1.fleet_pb2 import ModelIdentity
from kvrelay_worker.kv.file_digest import Stamp, cached_file_digest, file_digest, stamp_of

# These say where a configuration came from, and change nothing that is computed.
_PROVENANCE_KEYS = {"_name_or_path", "_commit_hash", "transformers_version"}
# By folder: its files' stamps and their digest.
_adapters: dict[str, tuple[list[Stamp], str]] = {}


def handoff_digest(
    model: ModelIdentity,
    token_ids: Sequence[int],
    cache_salt: str,
    adapter: str,
    media: Sequence[tuple[str, int, int]] = (),
) -> bytes:
    """A hash of all that a sequence's KV depends on.

    `media` has each item's hash, offset and length, since two images can have the same tokens.
    """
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
    """A hash of a configuration, whatever its order and wherever it was loaded from."""
    return hashlib.sha256(json.dumps(_canonical(config), sort_keys=True).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(k): _canonical(v) for k, v in value.items() if k not in _PROVENANCE_KEYS}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def weights_digest(stamps: Mapping[Path, Stamp]) -> str:
    """A digest of a checkpoint's files, whatever their paths, given their stamps before the load.

    Raises SetupError if one has changed since, as the engine may then have either's weights.
    """
    try:
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(cached_file_digest, sorted(stamps)))
        changed = next((path for path, stamp in stamps.items() if stamp_of(path) != stamp), None)
    except FileNotFoundError as error:
        changed = error.filename
    if changed:
        raise SetupError(f"{changed} changed while it was being loaded; start the worker again")
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def adapter_digest(folder: str) -> str:
    """A digest of a LoRA adapter's files, as they were when this process first asked.

    An engine may go on with the weights that it loaded then. So if the files have changed since,
    or if there are none, the digest is one that no other worker has.
    """
    files = sorted(file for file in Path(folder).glob("adapter_*") if file.is_file())
    stamps = list(map(stamp_of, files))
    if folder not in _adapters:
        digest = hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()
        _adapters[folder] = stamps, digest
    first_stamps, digest = _adapters[folder]
    return digest if files and stamps == first_stamps else secrets.token_hex(32)
