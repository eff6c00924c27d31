"""Whether a prompt is worth a handoff. No I/O."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvrelay.reasons import LocalPrefill


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    cache_salt: str = ""
    priority: int = 0
    adapter: str = ""
    # Set if the request needs something that a handoff cannot give it.
    must_prefill_locally: LocalPrefill | None = None


class PrefixGuess:
    """Guesses what the engine's prefix cache holds, since the front end cannot ask it.

    A wrong guess costs only time: the connector pulls what is really missing.
    """

    def __init__(self, block_size: int, capacity_blocks: int) -> None:
        self._block_size = block_size
        self._capacity_blocks = capacity_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, prompt: Prompt) -> int:
        num_blocks = 0
        # The engine always computes the last token, so its block is never a hit.
        for block in self._hashes(prompt, len(prompt.token_ids) - 1):
            if block not in self._blocks:
                break
            num_blocks += 1
        return num_blocks * self._block_size

    def remember(self, prompt: Prompt) -> None:
        # Last block first, so that a prompt's tail is forgotten before its head, as in vLLM.
        for block in reversed(list(self._hashes(prompt, len(prompt.token_ids)))):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity_blocks:
            self._blocks.popitem(last=False)

    def _hashes(self, prompt: Prompt, num_tokens: int) -> Iterator[int]:
        chained = hash((prompt.cache_salt, prompt.adapter))
        for end in range(self._block_size, num_tokens + 1, self._block_size):
            chained = hash((chained, *prompt.token_ids[end - self._block_size : end]))
            yield chained


def local_reason(prompt: Prompt, guess: PrefixGuess, min_remote_tokens: int) -> LocalPrefill | None:
    """Why to prefill the prompt locally, or None to hand it off."""
    if prompt.must_prefill_locally:
        return prompt.must_prefill_locally
    # Decode computes the last token itself, so a prompt of one token has nothing to move.
    if len(prompt.token_ids) < max(2, min_remote_tokens):
        return LocalPrefill.SHORT_PROMPT
    if (
        min_remote_tokens
        and len(prompt.token_ids) - guess.cached_tokens(prompt) < min_remote_tokens
    ):
        return LocalPrefill.CACHED_PROMPT
    return None
