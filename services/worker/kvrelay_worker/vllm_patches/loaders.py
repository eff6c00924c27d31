"""Watches vLLM load the model in a rank, to learn which weights it really has.

vLLM makes a rank's connector only after the load, when the files may be others already. It has no
hook before that, so the plugin wraps its model loaders. They change only for kvrelay's engines.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from kvrelay.errors import SetupError
from kvrelay_worker.ascend.old_connectors import ASCEND_NAMES
from kvrelay_worker.kv.file_digest import Stamp, stamp_of
from kvrelay_worker.kv.identity import config_digest, weights_digest
from kvrelay_worker.vllm_patches.ascend_c8 import keep_c8_whole

Tensors = Iterable[tuple[str, torch.Tensor]]

_CONNECTOR_NAMES = ("KVRelayConnector", *ASCEND_NAMES)
# By the id of a model's configuration: the digest of its weights, or why there is none.
_loaded: dict[int, str | SetupError] = {}


@functools.cache
def watch_loaders() -> None:
    """Wraps `load_model` of every loader made from now on, to record what it loads."""
    construct = BaseModelLoader.__init__

    @functools.wraps(construct)
    def construct_watched(loader: Any, *args: Any, **kwargs: Any) -> None:
        construct(loader, *args, **kwargs)
        loader.load_model = functools.partial(_load_model, loader, loader.load_model)

    BaseModelLoader.__init__ = construct_watched


def loaded_weights(config: VllmConfig) -> str:
    """The digest of the weights that this rank has loaded. Raises SetupError."""
    if config.load_config.load_format == "dummy":
        return config_digest({"random weights": config.model_config.seed})
    found = _loaded.get(id(config.model_config))
    if found is None:
        raise SetupError(
            "kvrelay's plugin did not see the weights being loaded; add kvrelay to VLLM_PLUGINS"
        )
    if isinstance(found, SetupError):
        raise found
    return found


def _load_model(
    loader: Any,
    load: Callable[..., Any],
    vllm_config: VllmConfig,
    model_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    run = functools.partial(load, vllm_config, model_config, *args, **kwargs)
    if not any(name in str(vllm_config.kv_transfer_config) for name in _CONNECTOR_NAMES):
        return run()
    # A drafter's weights decide only how good its drafts are.
    is_drafter = model_config is not vllm_config.model_config
    if is_drafter or vllm_config.load_config.load_format == "dummy":
        model = run()
    else:
        recorder = _LoadRecorder(loader)
        model = run()
        try:
            _loaded[id(model_config)] = recorder.digest(model)
        except SetupError as error:
            _loaded[id(model_config)] = error  # Only the connector can tell its front end.
    keep_c8_whole(model)
    return model


class _LoadRecorder:
    """Records the files that one loader chooses, or else the tensors that it gives the model."""

    def __init__(self, loader: Any) -> None:
        self._files: dict[Path, Stamp] = {}
        self._tensors: dict[str, str] = {}
        if hasattr(loader, "_prepare_weights"):
            loader._prepare_weights = functools.partial(self._prepare, loader._prepare_weights)
        loader.load_weights = functools.partial(self._load_weights, loader.load_weights)

    def digest(self, model: Any) -> str:
        """A digest of the weights: of the files if seen, as no parallelism changes those."""
        if self._files:
            return weights_digest(self._files)
        return config_digest(self._tensors or _state_dict_hashes(model))

    def _prepare(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stamps the files that vLLM has just fetched. It lists them alone, or after a folder."""
        prepared = prepare(*args, **kwargs)
        names = prepared[1] if isinstance(prepared, tuple) else prepared
        if isinstance(names, list) and all(Path(name).is_file() for name in names):
            for path in map(Path, names):
                self._files.setdefault(path, stamp_of(path))
        return prepared

    def _load_weights(
        self, load: Callable[..., None], model: Any, *args: Any, **kwargs: Any
    ) -> None:
        take = model.load_weights
        model.load_weights = lambda weights, **options: take(self._hashing(weights), **options)
        try:
            load(model, *args, **kwargs)
        finally:
            model.load_weights = take
        if not (self._files or self._tensors):  # Next, vLLM may repack the weights out of sight.
            self._tensors = _state_dict_hashes(model)

    def _hashing(self, weights: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if not self._files:  # They come from elsewhere, as from an object store.
                self._tensors[name] = _hash(tensor)
            yield name, tensor


def _state_dict_hashes(model: Any) -> dict[str, str]:
    held = model.state_dict()
    if any(name.endswith(".weight") and not tensor.numel() for name, tensor in held.items()):
        raise SetupError(
            "this --load-format repacks the weights before kvrelay can read them; choose another"
        )
    return {name: _hash(tensor) for name, tensor in held.items()}


def _hash(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {xxhash.xxh3_128_hexdigest(data)}"
