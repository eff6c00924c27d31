"""Works around two crashes of vLLM's CPU engine, which a worker meets sooner than a server."""

import functools
import importlib
import importlib.util
from typing import Any

import torch

_RUNNER = "vllm.v1.worker.cpu_model_runner"


@functools.cache
def patch_cpu_engine() -> None:
    """Applies both workarounds, once in a process."""
    _ask_for_amx()
    _fix_seeded_chunked_prefill()


def _ask_for_amx() -> None:
    """Asks Linux for Intel's AMX instructions, since it kills a process that uses them unasked.

    vLLM's attention kernel does not ask. A large matrix product does, but a small model whose first
    step is one token, as a decode worker's is, has made none. Other CPUs ignore this call.
    """
    torch.cpu._init_amx()


def _fix_seeded_chunked_prefill() -> None:
    """Keeps a seeded prompt that is prefilled in chunks from killing the engine, up to 0.32.

    vLLM samples a token after each chunk, drops it, and then winds the request's generator back,
    which only a GPU's generator can do. Fallbacks bring many prompts at once, and so cause chunks.
    """
    if not importlib.util.find_spec(_RUNNER):
        return  # The newer runner has no generators.
    runner = importlib.import_module(_RUNNER).CPUModelRunner
    sample_tokens = runner.sample_tokens

    def sample_without_unfinished_prompts_generators(self: Any, *arguments: Any) -> Any:
        generators = self.input_batch.generators
        is_dropped = self.discard_request_mask.np
        aside = {row: generators.pop(row) for row in list(generators) if is_dropped[row]}
        try:
            return sample_tokens(self, *arguments)
        finally:
            generators.update(aside)

    runner.sample_tokens = sample_without_unfinished_prompts_generators
