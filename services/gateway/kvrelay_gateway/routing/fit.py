"""Which workers may take a request that does not fit them all. The gateway cannot count tokens."""

import math
from http import HTTPStatus

from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.target import Target
from kvrelay_gateway.routing.worker_view import WorkerView

# Room for what a chat template adds to a prompt.
_TEMPLATE_TOKENS = 256


def length_limit(worker: Worker) -> float:
    """An unknown limit may be any, so it counts as the longest."""
    return worker.max_model_len or math.inf


def may_answer_better(other: WorkerView, asked: WorkerView, status: int, target: Target) -> bool:
    """Whether `other` may serve a request that `asked` answered with this status."""
    if status == HTTPStatus.BAD_REQUEST and other.models & asked.models:
        ours, theirs = asked.worker.max_model_len, other.worker.max_model_len
        return theirs != ours and (theirs > ours or not theirs)
    if status != HTTPStatus.NOT_FOUND:
        return False
    if target.stored_id:  # Its id does not tell where it is if its client chose it, or it moved.
        return other is not asked and other.worker.may_store_responses
    # Only vLLM could read the body, so `asked` was a guess at its model.
    return target.model is None and not other.models <= asked.models


def shortfall(prefill: WorkerView, decode: WorkerView, prefix: Prefix) -> float:
    """How far the prompt may be over the prefill worker's limit, and still within decode's."""
    # No token is shorter than a byte.
    most_tokens = min(prefix.size_bytes + _TEMPLATE_TOKENS, length_limit(decode.worker))
    return max(0, most_tokens - length_limit(prefill.worker))
