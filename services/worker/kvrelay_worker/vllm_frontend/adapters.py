"""Private copies of a worker's LoRA adapters."""

import shutil
from pathlib import Path

import msgspec
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

_FILES = ("adapter_*", "new_embeddings*")


def private_copy(adapter: LoRARequest, folder: Path) -> LoRARequest:
    """Copies an adapter's files into `folder`, and returns the request that loads the copy.

    vLLM reads an adapter again whenever it has evicted it, and the user's files may change. With
    the copy, the adapter's digest is always that of the weights in use.
    """
    source = Path(get_adapter_absolute_path(adapter.lora_path))
    files = [file for pattern in _FILES for file in source.glob(pattern) if file.is_file()]
    if not files:
        return adapter  # vLLM says best what is wrong with it.
    copy = folder / f"adapter-{adapter.lora_int_id}"
    copy.mkdir()
    for file in files:
        shutil.copyfile(file, copy / file.name)
    return msgspec.structs.replace(adapter, lora_path=str(copy))
