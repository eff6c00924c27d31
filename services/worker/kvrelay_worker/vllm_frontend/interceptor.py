"""The object that vLLM's OpenAI layer is given in place of its engine.

That layer renders a request into prompts of tokens, and calls `generate` for each. This is where
kvrelay steps in. Everything else passes through to the engine.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.lora.request import LoRARequest

from kvrelay_worker.vllm_frontend.adapters import Adapters
from kvrelay_worker.vllm_patches.front_end import check_admission_with, skip_admission_check

# The `generate` that serves the current HTTP request. Only a context variable can carry it through
# vLLM's layer, and this file is the only one that reads it.
GENERATE: ContextVar[Callable[..., Any]] = ContextVar("generate")


@dataclass(eq=False)
class Admitted:
    """What one prompt counts for against vLLM's --max-num-queued-reqs and -tokens."""

    num_sequences: int
    # 0 once the prompt is prefilled.
    num_tokens: int


class Interceptor:
    """An EngineClient that sends `generate` to kvrelay, and applies vLLM's queue limits."""

    def __init__(self, engine: EngineClient, private_folder: Path) -> None:
        self.engine = engine
        self.adapters = Adapters(engine, private_folder)
        self._admitted: set[Admitted] = set()
        skip_admission_check(engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Passes one prompt on to `EngineBackend.generate`, with the request that it is of."""
        return GENERATE.get()(*args, **kwargs)

    async def add_lora(self, adapter: LoRARequest) -> bool:
        return await self.adapters.load(adapter)

    async def notify_kv_transfer_request_rejected(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, or vLLM would pass a client's transfer parameters to the connector."""

    @contextlib.contextmanager
    def admit(self, num_sequences: int, num_tokens: int) -> Iterator[Admitted]:
        """Counts a prompt against vLLM's queue limits for the length of the block.

        Over a limit it raises vLLM's own error, which its layer answers with a 503.
        """
        self.check_admission(num_sequences)
        admitted = Admitted(num_sequences, num_tokens)
        self._admitted.add(admitted)
        try:
            yield admitted
        finally:
            self._admitted.remove(admitted)

    def check_admission(self, *args: Any, **kwargs: Any) -> None:
        """Runs the engine's own check on the two counts below, which include waiting prompts."""
        check_admission_with(self.engine, self, *args, **kwargs)

    def get_num_unfinished_requests(self) -> int:
        return sum(admitted.num_sequences for admitted in self._admitted)

    def get_num_queued_tokens(self) -> int:
        return sum(admitted.num_tokens for admitted in self._admitted)
