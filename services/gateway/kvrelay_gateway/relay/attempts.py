"""When a request goes to another decode worker, and when it fails instead."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from http import HTTPStatus

from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.relay.exchange import (
    Disconnected,
    Evicted,
    Exchange,
    Moved,
    Overloaded,
    Response,
    Unreached,
    WorkerLost,
)
from kvrelay_gateway.relay.losses import Losses
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.fit import lacks_named_state, may_answer_better
from kvrelay_gateway.routing.fleet import Choice
from kvrelay_gateway.routing.target import Target
from kvrelay_gateway.routing.worker_view import WorkerView

log = logging.getLogger(__name__)

_PAUSE_S = 0.2
# An answer that is not streamed starts over each time, and so might never end.
_MAX_EVICTIONS = 8


class Retries:
    """What one request keeps from worker to worker: whom it tried, its losses and its journal."""

    def __init__(self, pool: RelayPool, target: Target) -> None:
        # Once this is set, a retry is a migration: the next worker must go on with the stream.
        self.client_is_streaming = False
        # What the client has been sent, in a form that only workers read.
        self.journal = b""
        self._pool, self._target = pool, target
        self._tried: list[WorkerView] = []
        # Those that would only repeat another's refusal.
        self._ruled_out: set[WorkerView] = set()
        # Once one worker lacks what the request names: the untried ones that may hold it.
        self._may_hold_it: list[WorkerView] = []
        self._last_to_respond: Worker | None = None
        self._not_found: Response | None = None
        # The last refusal for lack of room.
        self._no_room: Response | ApiError | None = None
        self._answer: Response | ApiError | None = None
        self._losses = Losses(pool.network.peer_timeout_s)
        self._evictions = 0
        self._cause = ""
        self._wait_until_s = 0.0

    @property
    def lost_workers(self) -> int:
        return self._losses.count

    async def next_step(self, standing_by: Choice | None = None) -> Choice | Response:
        """The workers to try, or else the response to pass on. Raises ApiError if there is neither.

        After a loss, it waits a while for a worker to join.
        """
        if self._answer:
            return self._end(self._answer)
        while not self._pool.closed:
            if what := self._losses.too_many():
                message = f"The request lost {what}: {self._cause}."
                return self._end(ApiError(HTTPStatus.BAD_GATEWAY, message))
            if self._not_found and not self._may_hold_it:
                # A worker that was too full to look may be the one that has it.
                return self._end(self._why_missing() or self._no_room or self._not_found)
            try:
                choice = standing_by or self._choose()
            except ApiError as error:
                if time.monotonic() >= self._wait_until_s:
                    return self._end(self._no_room or error)
                # A silent one would hold the request for another peer timeout.
                self._tried = [view for view in self._tried if view.answers is False]
                await asyncio.sleep(_PAUSE_S)
            else:
                self._tried.append(choice.decode)
                return choice if self._target.generates else replace(choice, prefills=[])
        return self._end(ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The gateway is shutting down."))

    def note_response(self, response: Response) -> None:
        if response.try_another:
            self._no_room = response
        elif lacks_named_state(response.status, response.body, self._target):
            holders = self._pool.fleet.past_decoders(self._target)
            self._may_hold_it = [view for view in holders if view not in self._tried]
            self._not_found = response
        elif response.status == HTTPStatus.OK or not self._another_may_serve(response.status):
            is_missing = response.status == HTTPStatus.NOT_FOUND
            self._answer = (is_missing and self._why_missing()) or response

    def note_loss(self, lost: WorkerLost, exchange: Exchange) -> None:
        """Takes over the failed exchange's journal. Raises ApiError if a stream cannot migrate."""
        view = self._tried[-1]
        if exchange.status == HTTPStatus.OK:
            self._not_found = None
        has_streamed = exchange.is_stream and self.client_is_streaming
        self._evictions += isinstance(lost, Evicted) and not has_streamed
        if self._evictions >= _MAX_EVICTIONS:
            raise _all_full()
        if isinstance(lost, Overloaded):
            self._no_room = _all_full()
        elif not isinstance(lost, Unreached | Moved):
            log.warning("a request lost %s: %s", view.worker.id, lost)
            self._no_room = None
            if not (view.draining or isinstance(lost, Evicted)):
                self._losses.note(view, exchange.attempt(), isinstance(lost, Disconnected))
        if isinstance(lost, Unreached) and not has_streamed:
            return
        self._cause = str(lost)
        # The time that it took to find a hung worker is part of the wait for another.
        self._wait_until_s = time.monotonic() + self._pool.network.peer_timeout_s - lost.silent_s
        if has_streamed and exchange.journal is None:
            raise self._migration_error("its stream cannot move")
        if exchange.journal:  # An answer that is not streamed has one only if it was moving.
            self._last_to_respond = view.worker
            self.journal += exchange.journal

    def _choose(self) -> Choice:
        fleet, target = self._pool.fleet, self._target
        skipped = self._ruled_out.union(self._tried)
        maker = fleet.maker_of(target.stored_id) if target.stored_id else None
        if maker and maker not in skipped:
            return fleet.pair(maker, target.model, target.prefix)
        if self._may_hold_it:
            return fleet.pair(self._may_hold_it.pop(0), target.model, target.prefix)
        like = self._last_to_respond if self.journal else None
        if self._tried and (siblings := set(filter(self._losses.is_sibling, fleet.decoders()))):
            with contextlib.suppress(ApiError):  # They are the last resort.
                return fleet.choose(target.model, target.prefix, skipped | siblings, like)
        return fleet.choose(target.model, target.prefix, skipped, like)

    def _why_missing(self) -> ApiError | None:
        """A better answer than one worker's 404, if there is one."""
        fleet, model = self._pool.fleet, self._target.model
        if model and model not in fleet.first_names:
            names = {name for view in fleet.decoders() for name in view.models}
            if names - self._tried[-1].models:
                served = ", ".join(f"`{name}`" for name in sorted(names))
                message = f"The model `{model}` does not exist. This fleet serves {served}."
                return ApiError(HTTPStatus.NOT_FOUND, message, "model")
        return None

    def _another_may_serve(self, status: int) -> bool:
        asked, target = self._tried[-1], self._target
        left = set(self._pool.fleet.serving(target.model).all) - self._ruled_out
        better = {view for view in left if may_answer_better(view, asked, status, target)}
        self._ruled_out |= left - better
        return bool(better)

    def _end(self, outcome: Response | ApiError) -> Response:
        if isinstance(outcome, ApiError):
            why = f"no other took the stream over ({outcome})"
            # An error that this object holds would form a cycle with it, through its traceback.
            raise self._migration_error(why) if self.client_is_streaming else outcome.copy()
        if self.client_is_streaming:
            raise self._migration_error(f"the next one answered {outcome.status}")
        return outcome

    def _migration_error(self, why: str) -> ApiError:
        message = f"The decode worker was lost mid-answer: {self._cause}, and {why}."
        return ApiError(HTTPStatus.BAD_GATEWAY, message)


def _all_full() -> ApiError:
    message = "Every decode worker holds all the requests that it may."
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)
