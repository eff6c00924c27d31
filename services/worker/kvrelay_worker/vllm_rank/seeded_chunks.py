"""Keeps a seeded prompt that is prefilled in chunks from killing vLLM's CPU engine, up to 0.32.

vLLM samples a token after each chunk, drops it, and then winds the request's generator back, which
only a GPU's generator can do. Fallbacks bring many prompts at once, so they meet this first.
"""

import functools
import importlib
import importlib.util
from typing import Any

_RUNNER = "vllm.v1.worker.cpu_model_runner"


@functools.cache
def mend_cpu_runner() -> None:
    if not importlib.util.find_spec(_RUNNER):
        return  # The newer runner has no generators.
    runner = importlib.import_module(_RUNNER).CPUModelRunner
    sample_tokens = runner.sample_tokens

    def sample_without_unfinished_prompts_generators(self: Any, *arguments: Any) -> Any:
        generators, is_dropped = self.input_batch.generators, self.discard_request_mask.np
        aside = {row: generators.pop(row) for row in list(generators) if is_dropped[row]}
        try:
            return sample_tokens(self, *arguments)
        finally:
            generators.update(aside)

    runner.sample_tokens = sample_without_unfinished_prompts_generators
