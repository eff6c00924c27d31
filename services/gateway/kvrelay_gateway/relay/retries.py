"""When a request that loses its decode worker goes to another, and when it fails instead."""

import asyncio
import logging
import time
from http import HTTPStatus

from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.relay.exchange import Exchange, Overloaded, Unreached, WorkerLost
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.fleet import Choice
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.worker_view import WorkerView

log = logging.getLogger(__name__)

# In a row, with no output between. A request that kills its worker must not kill them all.
_MAX_LOSSES = 3
_PAUSE_S = 0.2


class Retries:
    """What one request keeps from worker to worker: whom it tried, its losses and its journal."""

    def __init__(self, pool: RelayPool) -> None:
        # Once this is set, a retry is a migration: the next worker must go on with the stream.
        self.client_is_streaming = False
        # What the client has been sent, in a form that only workers read.
        self.journal = b""
        self._pool = pool
        self._tried: list[WorkerView] = []
        self._last_to_respond: Worker | None = None
        self._overloaded = False
        self._losses = 0
        self._cause = ""
        self._wait_until_s = 0.0

    async def choose_workers(self, model: str | None, prefix: Prefix) -> Choice:
        """Raises ApiError if none is left. After a loss, it first waits a while for one to join."""
        like = self._last_to_respond if self.journal else None
        while not self._pool.closed:
            if self._losses >= _MAX_LOSSES:
                message = f"The request lost {_MAX_LOSSES} decode workers in a row: {self._cause}."
                raise self._no_worker(ApiError(HTTPStatus.BAD_GATEWAY, message))
            try:
                choice = self._pool.fleet.choose(model, prefix, self._tried, like)
            except ApiError as error:
                if time.monotonic() >= self._wait_until_s:
                    raise self._no_worker(_all_full() if self._overloaded else error) from None
                self._tried.clear()
                await asyncio.sleep(_PAUSE_S)
            else:
                self._tried.append(choice.decode)
                return choice
        message = "The gateway is shutting down."
        raise self._no_worker(ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message))

    def note_loss(self, lost: WorkerLost, exchange: Exchange) -> None:
        """Takes over the failed exchange's journal. Raises ApiError if a stream cannot migrate."""
        worker = self._tried[-1].worker
        if exchange.status:
            self._last_to_respond, self._overloaded = worker, False
        elif isinstance(lost, Unreached):
            self._overloaded |= isinstance(lost, Overloaded)
            return
        log.warning("a request lost %s: %s", worker.id, lost)
        self._losses, self._cause = self._losses + 1, str(lost)
        self._wait_until_s = time.monotonic() + self._pool.network.peer_timeout_s
        if self.client_is_streaming and exchange.journal is None:
            raise self.migration_error("its stream cannot move")
        if self.client_is_streaming and exchange.journal:
            self.journal += exchange.journal
            self._losses = 1

    def migration_error(self, why: str) -> ApiError:
        message = f"The decode worker was lost mid-answer: {self._cause}, and {why}."
        return ApiError(HTTPStatus.BAD_GATEWAY, message)

    def _no_worker(self, error: ApiError) -> ApiError:
        if self.client_is_streaming:
            return self.migration_error(f"no other took the stream over ({error})")
        return error


def _all_full() -> ApiError:
    message = "Every decode worker holds all the requests that it may."
    return ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)
