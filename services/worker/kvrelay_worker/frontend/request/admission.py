"""Counts each prompt against the worker's --max-requests, which refuses the least urgent first."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from http import HTTPStatus

import msgspec

from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus

_PRIORITY_HEADER = b"x-vllm-priority"


class _Urgency(msgspec.Struct):
    priority: int = 0


class NotAdmitted(ValueError):
    """The worker has no room for another of a request's prompts, and has said so already."""


def admit_prompt(status: FrontEndStatus, request: RelayedRequest, on_end: ExitStack) -> None:
    """Counts one more prompt until `on_end` is closed. Raises NotAdmitted."""
    if request.num_prompts >= status.max_requests:
        limit = f"{status.max_requests}, which is the worker's --max-requests"
        request.fail(HTTPStatus.BAD_REQUEST, f"The request has more prompts than {limit}.")
        raise NotAdmitted
    if request.num_prompts:  # The first one has the request's own place.
        if not status.has_room(request.may_overfill):
            request.refuse_as_overloaded()
            raise NotAdmitted
        on_end.enter_context(status.running())
    on_end.enter_context(request.counting_prompt())


def num_less_urgent(request: RelayedRequest, others: Iterable[RelayedRequest]) -> int:
    """How many prompts this request outranks. It is 0 unless the engine heeds priorities."""
    ranked = [(other.priority, other.num_prompts) for other in others if other.priority is not None]
    if not ranked or (own := _priority_of(request)) is None:
        return 0
    return sum(num_prompts for priority, num_prompts in ranked if priority > own)


def _priority_of(request: RelayedRequest) -> int | None:
    """As vLLM will read it. None if the body cannot be read."""
    with suppress(KeyError, ValueError):
        return int(dict(request.headers)[_PRIORITY_HEADER])
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(request.start.body, type=_Urgency).priority
    return None
