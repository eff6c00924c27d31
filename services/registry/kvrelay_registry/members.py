"""Serves workers' joins, heartbeats and leaves."""

import contextlib
import functools
import time
from collections.abc import Callable

from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import Member
from kvrelay_registry import rules
from kvrelay_registry.records import Records, Request
from kvrelay_registry.store import Store, StoreUnavailable, Table
from kvrelay_registry.watch import WorkerWatch


class Members:
    """Applies workers' calls to the store, and to this replica's local records.

    While the store is down a call is recorded locally, and still fails. Its worker then tries each
    replica in turn, so that it finds one with a store, or else all of them have its record.
    """

    def __init__(self, store: Store, watch: WorkerWatch, lease_s: float) -> None:
        self._records = Records(store, Table.WORKERS, pb.MemberRecord, lease_s)
        self._watch = watch

    async def join(self, request: pb.JoinRequest) -> None:
        rule = functools.partial(rules.join, now_ms=round(time.time() * 1000))
        await self._apply(request.worker.id, request.worker.incarnation, rule, request)

    async def heartbeat(self, request: pb.HeartbeatRequest) -> None:
        rule = functools.partial(rules.heartbeat, now_ms=round(time.time() * 1000))
        await self._apply(request.worker_id, request.incarnation, rule, request)

    async def leave(self, request: pb.LeaveRequest) -> None:
        await self._apply(request.worker_id, request.incarnation, rules.leave, request)

    async def all(self) -> list[Member]:
        self._watch.require_store()
        return [rules.member(record) for record in await self._records.all()]

    async def _apply(
        self,
        worker_id: str,
        incarnation: str,
        rule: Callable[[pb.MemberRecord | None, Request], pb.MemberRecord | None],
        request: Request,
    ) -> None:
        def note_locally(record: pb.MemberRecord | None) -> None:
            if record is None or record.worker.incarnation == incarnation:
                self._watch.local.note(worker_id, record)

        try:
            self._watch.require_store()  # A frozen store would outlast the caller's deadline.
            record = await self._records.apply(worker_id, rule, request)
            note_locally(record)
        except StoreUnavailable:
            # Only the store can settle who holds an id.
            with contextlib.suppress(rules.Superseded):
                note_locally(rule(self._watch.last_known(worker_id), request))
            raise
