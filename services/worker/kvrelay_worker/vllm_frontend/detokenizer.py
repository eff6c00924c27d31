"""Makes vLLM's detokenizer for a stream whose tokens do not all come from this worker's engine."""

from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

_CONTEXT_TOKENS = 16


def new_detokenizer(tokenizer: Any, prompt: Any, params: SamplingParams) -> Any:
    """A detokenizer that gives the text that the engine's own would for this prompt."""
    tokenizer = tokenizer if params.detokenize else None
    request = SimpleNamespace(
        request_id="resumed",
        sampling_params=params,
        prompt_token_ids=_context(tokenizer, prompt.get("prompt_token_ids")),
        prompt_embeds=prompt.get("prompt_embeds"),
    )
    return IncrementalDetokenizer.from_new_request(tokenizer, request)


def _context(tokenizer: Any, token_ids: list[int] | None) -> list[int] | None:
    """As much of a prompt as the text of its next tokens depends on.

    With a fast tokenizer, vLLM decodes all that it is given twice, while the client waits for its
    first token. The prompt's tail will do if it has some text, and no part of a character.
    """
    if token_ids and (fast := getattr(tokenizer, "backend_tokenizer", None)):
        tail = token_ids[-_CONTEXT_TOKENS:]
        text = fast.decode(tail, skip_special_tokens=True)
        if text.strip() and "\N{REPLACEMENT CHARACTER}" not in text:
            return tail
    return token_ids
