"""Which workers may take a request that does not fit them all. The gateway cannot count tokens."""

from http import HTTPStatus

from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.target import Target
from kvrelay_gateway.routing.worker_view import WorkerView

# Room for what a chat template adds to a prompt.
_TEMPLATE_TOKENS = 256
# How vLLM begins its message for media that it was given only by name, and does not have.
_MEDIA_NOT_CACHED = b"Cache miss for "


def lacks_named_state(status: int, body: bytes, target: Target) -> bool:
    """Whether a worker's refusal says that it lacks something that an earlier request left.

    That is a stored response, whose id does not tell where it is if its client chose it. Or it is
    an image or the like that the client gives only by its `uuid`.
    """
    if status == HTTPStatus.NOT_FOUND:
        return bool(target.stored_id)
    return status == HTTPStatus.BAD_REQUEST and _MEDIA_NOT_CACHED in body


def may_answer_better(other: WorkerView, asked: WorkerView, status: int, target: Target) -> bool:
    """Whether `other` may serve a request that `asked` answered with this status."""
    if status == HTTPStatus.BAD_REQUEST and other.models & asked.models:
        ours = asked.worker.max_model_len
        theirs = other.worker.max_model_len
        return theirs != ours and (theirs > ours or not theirs)
    if status != HTTPStatus.NOT_FOUND:
        return False
    # Only vLLM could read the body, so `asked` was a guess at its model.
    return target.model is None and not other.models <= asked.models


def shortfall(prefill: WorkerView, decode: WorkerView, prefix: Prefix) -> float:
    """How far the prompt may be over the prefill worker's limit, and still within decode's."""
    if prefill.length_limit >= decode.length_limit:
        return 0
    # No token is shorter than a byte.
    most_tokens = min(prefix.size_bytes + _TEMPLATE_TOKENS, decode.length_limit)
    return max(0, most_tokens - prefill.length_limit)
