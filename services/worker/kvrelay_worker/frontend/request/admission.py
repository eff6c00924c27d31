"""Counts each prompt against the worker's --max-requests."""

from contextlib import ExitStack
from http import HTTPStatus

from kvrelay_worker.frontend.request.relayed_request import RelayedRequest
from kvrelay_worker.frontend.worker_status import FrontEndStatus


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
