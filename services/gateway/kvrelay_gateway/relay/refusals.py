"""Decides whether a worker's response is the request's answer, or another may do better. No I/O."""

from collections.abc import Sequence
from http import HTTPStatus

import msgspec

from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.relay.exchange import Response
from kvrelay_gateway.routing.fit import lacks_named_state, may_answer_better
from kvrelay_gateway.routing.fleet import Fleet
from kvrelay_gateway.routing.target import Target
from kvrelay_gateway.routing.worker_view import WorkerView


class Refusals(msgspec.Struct):
    """What one request has learned from the responses that it got. `tried` ends with the latest."""

    _fleet: Fleet
    _target: Target
    # Set once no other worker need be asked.
    answer: Response | ApiError | None = None
    # The last refusal for lack of room.
    no_room: Response | ApiError | None = None
    # The workers that would only repeat another's refusal.
    ruled_out: set[WorkerView] = msgspec.field(default_factory=set)
    # A worker lacks what the request names, such as a stored response. These may have it.
    _not_found: Response | None = None
    _may_hold_it: list[WorkerView] = msgspec.field(default_factory=list)

    def note(self, response: Response, tried: Sequence[WorkerView]) -> None:
        """Takes a worker's response, and sets `answer` unless another worker may do better."""
        status = response.status
        if response.try_another:
            self.no_room = response
        elif lacks_named_state(status, response.body, self._target):
            holders = self._fleet.past_decoders(self._target)
            self._may_hold_it = [view for view in holders if view not in tried]
            self._not_found = response
        elif status == HTTPStatus.OK or not self._another_may_serve(tried[-1], status):
            better = self._unknown_model(tried[-1]) if status == HTTPStatus.NOT_FOUND else None
            self.answer = better or response

    def note_found(self) -> None:
        """A worker has begun to answer, so it had what the request names."""
        self._not_found = None

    def next_holder(self) -> WorkerView | None:
        """An untried worker that may have what the request names."""
        return self._may_hold_it.pop(0) if self._may_hold_it else None

    def missing_everywhere(self, tried: Sequence[WorkerView]) -> Response | ApiError | None:
        """The answer, if every worker that might have what the request names has been asked."""
        if not self._not_found or self._may_hold_it:
            return None
        # A worker that was too full to look may be the one that has it.
        return self._unknown_model(tried[-1]) or self.no_room or self._not_found

    def _unknown_model(self, asked: WorkerView) -> ApiError | None:
        """A 404 that lists the whole fleet's models, if the worker's own would list fewer."""
        model = self._target.model
        if model and model not in self._fleet.first_names:
            names = {name for view in self._fleet.decoders() for name in view.models}
            if names - asked.models:
                served = ", ".join(f"`{name}`" for name in sorted(names))
                message = f"The model `{model}` does not exist. This fleet serves {served}."
                return ApiError(HTTPStatus.NOT_FOUND, message, "model")
        return None

    def _another_may_serve(self, asked: WorkerView, status: int) -> bool:
        """Whether a worker is left that may not refuse as `asked` did. It rules out the others."""
        left = set(self._fleet.serving(self._target.model).all) - self.ruled_out
        better = {view for view in left if may_answer_better(view, asked, status, self._target)}
        self.ruled_out |= left - better
        return bool(better)


def all_full() -> ApiError:
    message = "Every decode worker holds all the requests that it may."
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)
