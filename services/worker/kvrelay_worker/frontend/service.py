"""WorkerService on a decode worker."""

import asyncio
import logging
from collections.abc import AsyncIterator

from kvrelay import logs, rpc
from kvrelay.openai_api import HANDOFF_HEADER
from kvrelay.outbox import Outbox
from kvrelay.reasons import Fallback
from kvrelay.tasks import Tasks, until_first
from kvrelay.v1 import worker_pb2 as pb
from kvrelay_worker.frontend.dispatcher import ROUTE, Route
from kvrelay_worker.frontend.journal import Journal
from kvrelay_worker.frontend.relayed_request import AsgiApp, Exchange
from kvrelay_worker.frontend.servicer import Servicer
from kvrelay_worker.frontend.vitals import Vitals
from kvrelay_worker.frontend.worker_status import Tally

log = logging.getLogger(__name__)

_REASONS = {reason.value: reason for reason in Fallback}
_BEAT_INTERVAL_S = 1.0
# None stands for a message with no event.
_Outbox = Outbox[pb.Event | None]


class DecodeService(Servicer):
    def __init__(
        self, app: AsgiApp, tally: Tally, vitals: Vitals, engine_index: int | None = None
    ) -> None:
        """`engine_index` is None on an attached worker."""
        self._vitals = vitals
        self._engine_index = engine_index
        self._app = app
        super().__init__(tally)
        self._tasks = Tasks()

    async def Relay(  # type: ignore[override]
        self, requests: AsyncIterator[pb.RelayRequest], context: rpc.Context
    ) -> None:
        outbox: _Outbox = Outbox(lambda event: len(event.body) if event else 0)
        exchanges: dict[int, Exchange] = {}

        async def read() -> None:
            async for request in requests:
                for command in request.commands:
                    self._obey(command, exchanges, outbox)

        async def write() -> None:
            while True:
                await context.write(pb.RelayResponse(events=filter(None, await outbox.take())))

        async def beat() -> None:
            """Without it, the gateway takes this worker for dead, and moves its streams."""
            while True:
                if self._vitals.silent_s() <= _BEAT_INTERVAL_S / 2:
                    outbox.put(None)
                await asyncio.sleep(_BEAT_INTERVAL_S)

        try:
            await until_first(read(), write(), beat())
        finally:
            for exchange in exchanges.values():
                exchange.cancel()

    def _obey(self, command: pb.Command, exchanges: dict[int, Exchange], outbox: _Outbox) -> None:
        exchange_id = command.exchange_id
        exchange = exchanges.get(exchange_id)
        if exchange is None:
            if command.HasField("start"):
                journal = Journal(command.start.journal, sees_steps=self._engine_index is not None)
                exchange = exchanges[exchange_id] = Exchange(
                    exchange_id, command.start, outbox.put, journal, self._vitals.is_dead
                )
                task = self._tasks.spawn(self._serve(exchange, command.start))
                task.add_done_callback(lambda _: exchanges.pop(exchange_id))
        elif command.cancel:
            exchange.cancel()
        else:
            exchange.credit(command.credit_bytes)

    async def _serve(self, exchange: Exchange, start: pb.Start) -> None:
        if start.method == "POST" and not self._tally.has_room(has_begun=bool(start.journal)):
            exchange.refuse()
            return
        route = Route(
            peers=start.prefill_peers,
            no_peer_reason=_REASONS.get(start.no_peer_reason, Fallback.NO_PREFILL_WORKER),
            prefill_saturated=start.prefill_saturated,
            always_hand_off=pb.Header(name=HANDOFF_HEADER, value=b"always") in start.headers,
            exchange=exchange,
            engine_index=self._engine_index or 0,
        )
        ROUTE.set(route)
        logs.REQUEST_ID.set(start.origin.request_id)
        with self._tally.running():
            await exchange.run(self._app)
        times = {f"{s.name}_ms": round(s.duration_ms, 1) for s in exchange.timeline.stages}
        fields = logs.about(start.origin.request_id, status=exchange.status, **times)
        log.info("served %s", start.path, extra=fields)
