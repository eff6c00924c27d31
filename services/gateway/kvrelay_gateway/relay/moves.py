"""Moves a running request, with its KV, off a decode worker that is leaving.

The next worker gets the request while the old one still generates, and stands by. Only once it is
ready is the old one stopped. So a worker that cannot take the request costs the client nothing.
The workers' part is in their `frontend/migration/moves.py`.
"""

import functools
import time

from kvrelay.v1.fleet_pb2 import Origin
from kvrelay_gateway.relay.attempts import Retries
from kvrelay_gateway.relay.exchange import Exchange
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.fleet import Choice
from kvrelay_gateway.routing.target import Request, Target
from kvrelay_gateway.routing.worker_view import WorkerView

# A worker that declined may have been full, and have room by now.
_ASK_AGAIN_S = 5.0


class Mover:
    """Opens one request's exchanges. Its user closes those that `send` returns, and then it."""

    def __init__(
        self, pool: RelayPool, retries: Retries, request: Request, target: Target, origin: Origin
    ) -> None:
        self._pool, self._retries, self._origin = pool, retries, origin
        self._request, self._target = request, target
        self._standby: tuple[Choice, Exchange] | None = None
        self._is_ready = False
        # How much of the journal the worker that stands by was given.
        self._journal_bytes = 0
        # When each worker was last asked to stand by.
        self._asked: dict[WorkerView, float] = {}

    def standing_by(self) -> Choice | None:
        return self._standby[0] if self._standby and not self._standby[1].is_over else None

    def send(self, choice: Choice) -> Exchange:
        journal = self._retries.journal
        if self._standby and choice is self._standby[0]:
            (_, exchange), self._standby = self._standby, None
            exchange.on_ready = lambda: None
            self._asked.clear()
            exchange.go_on(journal[self._journal_bytes :])
        else:
            self.close()
            exchange = self._open(choice, journal, stands_by=False)
        exchange.on_leaving = functools.partial(self._prepare, choice.decode, exchange)
        return exchange

    def close(self) -> None:
        if self._standby:
            self._standby[1].close()
        self._standby = None

    def _prepare(self, view: WorkerView, leaving: Exchange) -> None:
        """Called twice a second for as long as the worker wants the request gone."""
        if self.standing_by():
            if self._is_ready:
                leaving.stop()
            return
        self.close()
        if leaving.journal is None or self._target.stored_id:
            return
        model, prefix = self._target.model, self._target.prefix
        now_s = time.monotonic()
        skipped = [asked for asked, at_s in self._asked.items() if now_s - at_s < _ASK_AGAIN_S]
        if not (choice := self._pool.fleet.successor(view, model, prefix, skipped)):
            return
        self._asked[choice.decode] = now_s
        journal = self._retries.journal + leaving.journal
        standby = self._open(choice, journal, stands_by=True)
        standby.on_ready = functools.partial(self._stop, leaving)
        self._standby, self._is_ready, self._journal_bytes = (choice, standby), False, len(journal)

    def _stop(self, leaving: Exchange) -> None:
        self._is_ready = True
        leaving.stop()

    def _open(self, choice: Choice, journal: bytes, stands_by: bool) -> Exchange:
        lost = self._retries.lost_workers
        return self._pool.send(self._request, choice, journal, lost, self._origin, stands_by)
