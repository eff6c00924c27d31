"""Makes the engine generate exactly the tokens that a migrated stream's client already has.

Some state cannot be rebuilt from a prompt: a grammar's position, a seeded generator, the counts
behind a frequency penalty. So the engine decodes the sent tokens again, under a grammar that allows
only the next of them. That restores all such state, and cannot give another token.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest

from kvrelay.v1.control_pb2 import Replay
from kvrelay_worker.vllm_patches.scheduler import set_grammar


class _OnlyThese(StructuredOutputGrammar):  # type: ignore[misc]
    """Allows one sequence of tokens, and calls `on_end` once the last has been accepted."""

    def __init__(self, token_ids: Sequence[int], on_end: Callable[[], bool]) -> None:
        self._token_ids = list(token_ids)
        self._on_end = on_end
        self._position = 0

    def fill_bitmask(self, bitmask: Any, batch_index: int) -> None:
        token_id = self._token_ids[self._position]
        row = bitmask[batch_index].numpy()
        row[:] = 0
        row.view(np.uint32)[token_id // 32] = 1 << token_id % 32

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """The drafts that match the sequence, short of its last token, where this grammar ends."""
        num_valid = 0
        for draft, wanted in zip(tokens, self._token_ids[self._position : -1], strict=False):
            if draft != wanted:
                break
            num_valid += 1
        return tokens[:num_valid]

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        end = self._position + len(tokens)
        if tokens != self._token_ids[self._position : end]:
            return False
        self._position = end
        return self._on_end() if self.is_terminated() else True

    def rollback(self, num_tokens: int) -> None:
        self._position -= num_tokens

    def is_terminated(self) -> bool:
        return self._position == len(self._token_ids)

    def reset(self) -> None:
        self._position = 0


class Replayer:
    """Swaps a replayed request's grammar for one that forces its sent tokens, and then back."""

    def __init__(self, config: VllmConfig) -> None:
        # A connector cannot reach the engine's manager. This one only advances grammars.
        self._manager = functools.cache(lambda: StructuredOutputManager(config))

    def begin(self, request: Request, replay: Replay) -> None:
        """Forces the request's first tokens to be the replay's. A second call does nothing.

        Call it once the request's own grammar is compiled.
        """
        # vLLM names each of `n` children by its index and its parent.
        index = int(request.request_id.partition("_")[0]) if len(replay.choices) > 1 else 0
        token_ids = list(replay.choices[index].token_ids)
        own = request.structured_output_request
        if request.num_output_tokens or own is None or isinstance(own.grammar, _OnlyThese):
            return

        def end() -> bool:
            set_grammar(request, own if replay.has_grammar else None)
            # The manager knows which of the tokens are reasoning, which no grammar sees.
            return not replay.has_grammar or self._manager().accept_tokens(request, token_ids)

        if not token_ids:
            end()
            return
        # vLLM applies a grammar only once reasoning has ended.
        forced = StructuredOutputRequest(own.params, reasoning_ended=True)
        forced.grammar = _OnlyThese(token_ids, end)
        set_grammar(request, forced)
