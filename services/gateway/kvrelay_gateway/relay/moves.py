"""Moves a running request, with its KV, off a decode worker that is leaving.

The next worker gets the request while the old one still generates, and stands by. Only once it is
ready is the old one stopped. So a worker that cannot take the request costs the client nothing.
The workers' part is in their `frontend/migration/moves.py`.
"""

import functools
import time
from dataclasses import dataclass

import msgspec

from kvrelay.v1.fleet_pb2 import Worker
from kvrelay_gateway.relay.exchange import Exchange
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.fleet import Placement
from kvrelay_gateway.routing.target import Request, Target
from kvrelay_gateway.routing.worker_view import WorkerView

# A worker that declined may have been full, and have room by now.
_ASK_AGAIN_S = 5.0


@dataclass
class _Standby:
    placement: Placement
    exchange: Exchange
    # How much of the journal it was given.
    journal_bytes: int
    is_ready: bool = False


class Successor(msgspec.Struct):
    """Finds a decode worker to take one request over, and keeps it standing by."""

    _pool: RelayPool
    _request: Request
    _target: Target
    _standby: _Standby | None = None
    _asked_at_s: dict[WorkerView, float] = msgspec.field(default_factory=dict)

    def placement(self) -> Placement | None:
        """The placement of the worker that stands by, if one does."""
        standby = self._standby
        return standby.placement if standby and not standby.exchange.is_over else None

    def prepare(
        self, view: WorkerView, leaving: Exchange, earlier_journal: bytes, lost_workers: int
    ) -> None:
        """Takes the move a step further. Called twice a second while `view` wants to leave."""
        if self._standby and self.placement():
            if self._standby.is_ready:
                leaving.stop()
            return
        self.dismiss()
        if leaving.journal is None or self._target.stored_id:
            return
        if not (placement := self._choose(view, leaving.worker)):
            return
        journal = earlier_journal + leaving.journal
        exchange = self._pool.send(self._request, placement, journal, lost_workers, stands_by=True)
        self._standby = _Standby(placement, exchange, len(journal))
        exchange.on_ready = functools.partial(_stop_old_worker, self._standby, leaving)

    def take_over(self, journal: bytes) -> Exchange:
        """Tells the worker that stands by to go on. The caller closes its exchange."""
        standby = self._standby
        assert standby
        self._standby = None
        self._asked_at_s.clear()
        standby.exchange.on_ready = lambda: None
        standby.exchange.go_on(journal[standby.journal_bytes :])
        return standby.exchange

    def dismiss(self) -> None:
        """Cancels the request at the worker that stands by, if one does."""
        if self._standby:
            self._standby.exchange.close()
        self._standby = None

    def _choose(self, leaving: WorkerView, old: Worker) -> Placement | None:
        now_s = time.monotonic()
        skipped = [view for view, at_s in self._asked_at_s.items() if now_s - at_s < _ASK_AGAIN_S]
        target = self._target
        if placement := self._pool.fleet.successor(
            leaving, old, target.model, target.prefix, skipped
        ):
            self._asked_at_s[placement.decode] = now_s
        return placement


def _stop_old_worker(standby: _Standby, leaving: Exchange) -> None:
    standby.is_ready = True
    leaving.stop()
