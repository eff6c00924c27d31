"""A worker's LoRA adapters: their private copies, and the changes that it has followed.

vLLM reads an adapter again whenever it has evicted it, and the user's files may change. So the
engine gets a copy, under a number that no other adapter has had. A request keeps the adapter that
it began with, whatever happens to that name meanwhile.
"""

import asyncio
import itertools
import shutil
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from vllm import envs
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from kvrelay.v1.fleet_pb2 import AdapterChange, Worker
from kvrelay_worker.frontend.backend import EngineRefusal
from kvrelay_worker.kv.identity import adapter_digest

_FILES = ("adapter_*", "new_embeddings*")
# A copy outlives its last request by this long, since the engine hears of an abort a step late.
_LINGER_S = 120.0
_MAX_UNLOADS_KEPT = 64


@dataclass(eq=False)
class Adapter:
    """One load of an adapter."""

    # What the engine is given.
    request: LoRARequest
    digest: str
    folder: Path
    # The requests that use it, and its name for as long as that means this one.
    num_users: int = 1


class Adapters:
    """vLLM's OpenAI layer keeps the names and checks each change. This keeps what they mean."""

    def __init__(self, engine: EngineClient, private_folder: Path) -> None:
        self._engine = engine
        self._private_folder = private_folder
        self._numbers = itertools.count(1)
        self._by_name: dict[str, Adapter] = {}
        # Also those that have lost their name, and that requests still use.
        self._kept: list[Adapter] = []
        self._names_had: set[str] = set()
        self._changes: dict[str, AdapterChange] = {}
        # By name, the change of another worker's that is being followed now.
        self._following: dict[str, AdapterChange] = {}
        self._one_at_a_time = asyncio.Lock()
        # vLLM's OpenAIServingModels. None while it loads the adapters that flags name.
        self.served: Any = None

    def describe(self) -> Worker:
        return Worker(
            models=list(self._by_name),
            adapters={name: adapter.digest for name, adapter in self._by_name.items()},
            changes_adapters=envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING,
            adapter_changes=self._changes,
        )

    def use(self, asked: LoRARequest, on_end: ExitStack) -> Adapter:
        """The adapter that a client has named, kept until `on_end`. Raises ValueError."""
        if not (adapter := self._by_name.get(asked.lora_name)):
            raise ValueError(f"The adapter `{asked.lora_name}` has just been unloaded.")
        return self._hold(adapter, on_end)

    def use_same(self, digest: str, on_end: ExitStack) -> Adapter:
        """The adapter with a peer's files, kept until `on_end`. Raises EngineRefusal."""
        same = (a for a in reversed(self._kept) if a.digest == digest)
        if not (adapter := next(same, None)):
            raise EngineRefusal(404, "that adapter is not loaded")
        return self._hold(adapter, on_end)

    async def load(self, asked: LoRARequest) -> bool:
        """Does the engine's `add_lora`, for vLLM's layer. If it fails, the name stays as it was."""
        name = asked.lora_name
        followed = self._following.get(name)
        adapter = await asyncio.to_thread(self._copy, asked, next(self._numbers))
        try:
            if followed and followed.digest != adapter.digest:
                raise ValueError(f"{asked.lora_path} lacks the files that were loaded from there")
            await self._engine.add_lora(adapter.request)
        except BaseException:
            shutil.rmtree(adapter.folder, ignore_errors=True)
            raise
        self._drop_name(name)
        self._by_name[name] = adapter
        self._kept.append(adapter)
        self._names_had.add(name)
        if self.served:
            own = AdapterChange(
                path=asked.lora_path, digest=adapter.digest, is_3d=asked.is_3d_lora_weight
            )
            self._note(name, followed or self._dated(name, own))
        return True

    def note_unloads(self) -> None:
        """Call it when vLLM's layer may have unloaded an adapter, which it tells nobody."""
        for name in self._by_name.keys() - self.served.lora_requests.keys():
            self._drop_name(name)
            self._note(name, self._dated(name, AdapterChange()))

    async def follow(self, name: str, change: AdapterChange) -> None:
        """Makes a change that a client made on another worker. Raises EngineRefusal."""
        if not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            raise EngineRefusal(403, "it was started without VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        async with self._one_at_a_time:
            if change.changed_unix_us <= self._changed_unix_us(name):
                return
            if change.path:
                await self._follow_load(name, change)
            else:
                await self.served.unload_lora_adapter(UnloadLoRAAdapterRequest(lora_name=name))
                self._drop_name(name)
                self._note(name, change)

    async def _follow_load(self, name: str, change: AdapterChange) -> None:
        asked = LoadLoRAAdapterRequest(
            lora_name=name, lora_path=change.path, load_inplace=True, is_3d_lora_weight=change.is_3d
        )
        self._following[name] = change
        try:
            result = await self.served.load_lora_adapter(asked)
        finally:
            del self._following[name]
        if not isinstance(result, str):
            raise EngineRefusal(result.error.code, result.error.message)

    def _copy(self, asked: LoRARequest, number: int) -> Adapter:
        source = Path(get_adapter_absolute_path(asked.lora_path))
        files = [file for pattern in _FILES for file in source.glob(pattern) if file.is_file()]
        folder = self._private_folder / f"adapter-{number}"
        folder.mkdir()
        for file in files:
            shutil.copyfile(file, folder / file.name)
        name = asked.lora_name
        request = msgspec.structs.replace(
            asked,
            # vLLM 0.30 keys its prefix cache by the name alone.
            lora_name=f"{name}#{number}" if name in self._names_had else name,
            lora_int_id=number,
            # With no files, vLLM says best what is wrong with the path.
            lora_path=str(folder) if files else asked.lora_path,
            load_inplace=False,
        )
        return Adapter(request, adapter_digest(str(folder)), folder)

    def _changed_unix_us(self, name: str) -> int:
        return self._changes[name].changed_unix_us if name in self._changes else 0

    def _dated(self, name: str, change: AdapterChange) -> AdapterChange:
        """Makes it later than the last change, whatever this machine's clock says."""
        change.changed_unix_us = max(time.time_ns() // 1000, self._changed_unix_us(name) + 1)
        return change

    def _note(self, name: str, change: AdapterChange) -> None:
        self._changes.pop(name, None)
        self._changes[name] = change
        unloaded = [other for other, last in self._changes.items() if not last.path]
        for other in unloaded[:-_MAX_UNLOADS_KEPT]:
            del self._changes[other]

    def _hold(self, adapter: Adapter, on_end: ExitStack) -> Adapter:
        adapter.num_users += 1
        on_end.callback(self._release, adapter)
        return adapter

    def _drop_name(self, name: str) -> None:
        if adapter := self._by_name.pop(name, None):
            self._release(adapter)

    def _release(self, adapter: Adapter) -> None:
        adapter.num_users -= 1
        if not adapter.num_users:
            self._kept.remove(adapter)
            asyncio.get_running_loop().call_later(_LINGER_S, shutil.rmtree, adapter.folder, True)
