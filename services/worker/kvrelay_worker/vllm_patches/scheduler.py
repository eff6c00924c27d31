"""Edits of the scheduler's requests and block pool, for which vLLM has no hook.

Call them only on the scheduler's thread.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.request import Request


def shorten_prompt(request: Request, num_tokens: int) -> None:
    """Makes a prefill stop short, since its last token would drop state that decode needs.

    Call it before the request is first scheduled.
    """
    # Not in place: offline, the caller owns the list.
    request.prompt_token_ids = request.prompt_token_ids[:num_tokens]
    del request._all_token_ids[num_tokens:]
    request.num_prompt_tokens = num_tokens
    request.max_tokens = 1
    request.block_hashes.clear()  # The last ones may cover dropped tokens.
    request.update_block_hashes()


def extend_prompt(request: Request) -> Callable[[int], None]:
    """Adds the token that a peer is yet to sample, and returns the function that fills it in.

    Call it before vLLM first schedules the request, so that it sets a block aside for that token
    too. Call the function before the request first runs.
    """
    place = request.num_prompt_tokens
    num_hashes = len(request.block_hashes)

    def fill_in(token_id: int) -> None:
        for token_ids in request.prompt_token_ids, request._all_token_ids:
            del token_ids[place:]
            token_ids.append(token_id)
        del request.block_hashes[num_hashes:]
        request.update_block_hashes()

    request.num_prompt_tokens += 1
    fill_in(request.prompt_token_ids[-1])
    return fill_in


def allow_loads(request: Request) -> None:
    """Lets the connector fail a request that wants its prompt's logprobs.

    A connector can end a request only by a failed load, and vLLM would start no load for this one.
    """
    if hasattr(request, "prefix_cache_hit_limit"):
        request.prefix_cache_hit_limit = None
    else:
        request.skip_reading_prefix_cache = False


def take_back_blocks(manager: Any, request: Request) -> None:
    """Preempts a request whose pull has ended and that has yet to run, which vLLM never does."""
    manager.free(request)
    request.num_computed_tokens = 0


def end_with_next_token(request: Request) -> None:
    """Stops a request that is to move. An abort would not let its last KV be pinned."""
    # The placeholders are the tokens of earlier steps that are still running.
    num_tokens = request.num_output_tokens + request.num_output_placeholders + 1
    request.max_tokens = min(request.max_tokens, num_tokens)


def set_grammar(request: Request, structured_output: Any) -> None:
    """Swaps a running request's grammar, which is the one way to force its next tokens."""
    request.structured_output_request = structured_output


def hold_blocks(pool: Any, blocks: list[Any]) -> None:
    """Keeps cached blocks from eviction for a loan. vLLM holds blocks only for its requests."""
    pool.touch(blocks)


def release_blocks(pool: Any, blocks: list[Any]) -> None:
    """Undoes `hold_blocks`. The last go first, as vLLM frees a request's."""
    pool.free_blocks(reversed(blocks))


def evict_next(pool: Any, blocks: list[Any], max_empty: int) -> None:
    """Has vLLM reuse these free blocks before any other cached one. Empty ones stay ahead.

    vLLM evicts by age alone, and cannot know that a peer has the same KV. With more than
    `max_empty` empty blocks it evicts nothing, so the queue is left as it is.
    """
    queue = pool.free_block_queue
    empty: list[Any] = []
    while queue.num_free_blocks and len(empty) <= max_empty:
        first = queue.popleft()
        if first.block_hash:
            queue.prepend_n([first])
            for block in blocks:
                queue.remove(block)
            queue.prepend_n(blocks)
            break
        empty.append(first)
    queue.prepend_n(empty)
