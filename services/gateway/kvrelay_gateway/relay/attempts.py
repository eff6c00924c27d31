"""Sends one request to one decode worker after another, until it has an answer or must fail."""

import asyncio
import contextlib
import functools
import logging
import time
from http import HTTPStatus
from typing import Self

from msgspec.structs import replace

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
from kvrelay_gateway.relay.moves import Successor
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.relay.refusals import Refusals, all_full
from kvrelay_gateway.routing.fleet import Placement
from kvrelay_gateway.routing.target import Request, Target
from kvrelay_gateway.routing.worker_view import WorkerView

log = logging.getLogger(__name__)

_PAUSE_S = 0.2
# An answer that is not streamed starts over each time, and so might never end.
_MAX_EVICTIONS = 8


class Attempts:
    """A request's first attempt and its retries.

    For each, call `choose` and `send`, then `note_response` or `note_loss`, and close the exchange.
    """

    def __init__(self, pool: RelayPool, request: Request, target: Target) -> None:
        # Once this is set, a retry is a migration: the next worker must go on with the stream.
        self.client_is_streaming = False
        self._pool = pool
        self._request = request
        self._target = target
        self._tried: list[WorkerView] = []
        self._refusals = Refusals(pool.fleet, target)
        self._losses = Losses(pool.network.peer_timeout_s)
        self._successor = Successor(pool, request, target)
        # What the client has been sent, in a form that only workers read, and who last added to it.
        self._journal = b""
        self._journal_writer: Worker | None = None
        self._evictions = 0
        self._loss_cause = ""
        self._wait_until_s = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._successor.dismiss()

    async def choose(self) -> Placement | Response:
        """The workers to try next, or else the response to pass on. Raises ApiError if neither.

        After a loss, it waits a while for a worker to join.
        """
        if answer := self._refusals.answer:
            return self._end(answer)
        while not self._pool.closed:
            if what := self._losses.too_many():
                message = f"The request lost {what}: {self._loss_cause}."
                return self._end(ApiError(HTTPStatus.BAD_GATEWAY, message))
            if missing := self._refusals.missing_everywhere(self._tried):
                return self._end(missing)
            try:
                placement = self._successor.placement() or self._place()
            except ApiError as error:
                if time.monotonic() >= self._wait_until_s:
                    return self._end(self._refusals.no_room or error)
                # Let the tried workers be chosen again, except those that do not answer: each
                # would hold the request for another peer timeout.
                self._tried = [view for view in self._tried if view.answers is False]
                await asyncio.sleep(_PAUSE_S)
            else:
                self._tried.append(placement.decode)
                return placement if self._target.generates else replace(placement, prefills=[])
        return self._end(ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The gateway is shutting down."))

    def send(self, placement: Placement) -> Exchange:
        """Gives the request to the decode worker that `choose` returned."""
        if placement is self._successor.placement():
            exchange = self._successor.take_over(self._journal)
        else:
            self._successor.dismiss()
            exchange = self._pool.send(self._request, placement, self._journal, self._losses.count)
        exchange.on_leaving = functools.partial(self._prepare_move, placement.decode, exchange)
        exchange.has_equal = self._has_equal
        return exchange

    def note_response(self, response: Response) -> None:
        self._refusals.note(response, self._tried)

    def note_loss(self, lost: WorkerLost, exchange: Exchange) -> None:
        """Takes over the failed exchange's journal. Raises ApiError if a stream cannot migrate."""
        view = self._tried[-1]
        if exchange.status == HTTPStatus.OK:
            self._refusals.note_found()
        has_streamed = exchange.is_stream and self.client_is_streaming
        if isinstance(lost, Evicted) and not has_streamed:
            self._evictions += 1
        if self._evictions >= _MAX_EVICTIONS:
            raise all_full()
        if isinstance(lost, Overloaded):
            self._refusals.no_room = all_full()
        elif not isinstance(lost, Unreached | Moved):
            log.warning("a request lost %s: %s", view.worker.id, lost)
            self._refusals.no_room = None
            if not (view.draining or isinstance(lost, Evicted)):
                self._losses.note(view, exchange.attempt(), isinstance(lost, Disconnected))
        if isinstance(lost, Unreached) and not has_streamed:
            return
        self._loss_cause = str(lost)
        # The time that it took to find a hung worker is part of the wait for another.
        self._wait_until_s = time.monotonic() + self._pool.network.peer_timeout_s - lost.silent_s
        if has_streamed and exchange.journal is None:
            raise self._migration_error("its stream cannot move")
        if exchange.journal:  # An answer that is not streamed has one only if it was moving.
            self._journal_writer = exchange.worker
            self._journal += exchange.journal

    def _place(self) -> Placement:
        """Picks the next workers. One that holds what the request names comes first."""
        fleet = self._pool.fleet
        model = self._target.model
        prefix = self._target.prefix
        skipped = self._refusals.ruled_out.union(self._tried)
        if stored_id := self._target.stored_id:
            holder = fleet.worker_that_stored(stored_id)
            if holder and holder not in skipped:
                return fleet.pair(holder, model, prefix)
        if holder := self._refusals.next_holder():
            return fleet.pair(holder, model, prefix)
        if self._tried and (siblings := set(filter(self._losses.is_sibling, fleet.decoders()))):
            # Workers in a lost one's failure domain are the last resort.
            with contextlib.suppress(ApiError):
                return fleet.choose(model, prefix, skipped | siblings, self._journal_writer)
        return fleet.choose(model, prefix, skipped, self._journal_writer)

    def _has_equal(self, worker: Worker) -> bool:
        if self._target.stored_id:  # Only its own worker has what the request needs.
            return False
        return self._pool.fleet.can_go_on(worker, self._target.model)

    def _prepare_move(self, view: WorkerView, leaving: Exchange) -> None:
        self._successor.prepare(view, leaving, self._journal, self._losses.count)

    def _end(self, outcome: Response | ApiError) -> Response:
        """Returns the last response, or raises ApiError if it is an error or a stream has begun."""
        if isinstance(outcome, ApiError):
            why = f"no other took the stream over ({outcome})"
            # An error that this object holds would form a cycle with it, through its traceback.
            raise self._migration_error(why) if self.client_is_streaming else outcome.copy()
        if self.client_is_streaming:
            raise self._migration_error(f"the next one answered {outcome.status}")
        return outcome

    def _migration_error(self, why: str) -> ApiError:
        message = f"The decode worker was lost mid-answer: {self._loss_cause}, and {why}."
        return ApiError(HTTPStatus.BAD_GATEWAY, message)
