"""One request's whole course through the gateway. The HTTP and gRPC APIs both call `forward`."""

import asyncio
import functools
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Protocol

from kvrelay.serving_api.openai_api import DONE, Headers
from kvrelay_gateway.monitoring.history import HistoryEntry
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.relay.attempts import Attempts
from kvrelay_gateway.relay.exchange import Exchange, Moved, Response, WorkerLost
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.fleet import Placement
from kvrelay_gateway.routing.target import Request, read_target

# A larger body is read on a thread, since it would hold up every stream.
_INLINE_BODY_BYTES = 1 << 20


class ClientWriter(Protocol):
    """Sends a response to the client that asked for it, over HTTP or gRPC."""

    def start(self, status: int, headers: Headers, has_part: bool) -> Awaitable[None]:
        """Begins the response. It is called once, however many workers the request takes.

        With `has_part`, a `write` follows at once.
        """

    def write(self, part: bytes, is_last: bool) -> Awaitable[None]:
        """Sends a part of the body, and waits while the client is behind."""

    def write_at_once(self, part: bytes) -> bool:
        """Sends a part without waking the request's task, or returns False to get it by `write`."""


async def forward(
    request: Request, client: ClientWriter, pool: RelayPool, monitor: Monitor, entry: HistoryEntry
) -> None:
    """Has a decode worker answer the client. Raises ApiError, even after `client.start`."""
    if len(request.body) < _INLINE_BODY_BYTES:
        target = read_target(request)
    else:
        target = await asyncio.to_thread(read_target, request)
    entry.named_model = target.model or ""
    entry.model = pool.fleet.first_name(entry.named_model)
    change = pool.adapters.admit(target) if target.adapter else None
    with Attempts(pool, request, target) as attempts:
        while isinstance(chosen := await attempts.choose(), Placement):
            worker = chosen.decode.worker
            entry.note_sent(chosen)
            exchange = attempts.send(chosen)
            exchange.on_usage = functools.partial(entry.note_usage, monitor.traffic_of(worker))
            try:
                await exchange.started()
                if exchange.is_stream:
                    if not attempts.client_is_streaming:
                        attempts.client_is_streaming = True
                        entry.status = exchange.status
                        await client.start(exchange.status, exchange.headers, exchange.has_part)
                    await _pass_stream(exchange, client, entry)
                    return
                # The client gets it only when it is whole, so a retry can start afresh.
                attempts.note_response(await exchange.read_response())
            except WorkerLost as lost:
                if not isinstance(lost, Moved):
                    entry.error = f"{worker.id}: {lost}"
                attempts.note_loss(lost, exchange)  # The next worker goes on from the journal.
            finally:
                entry.stages = exchange.stages
                exchange.close()
    if change and chosen.status == HTTPStatus.OK:
        await pool.adapters.spread(change)
    await _pass_whole(chosen, client, entry)


async def _pass_whole(response: Response, client: ClientWriter, entry: HistoryEntry) -> None:
    entry.status = response.status
    entry.is_whole = True
    entry.note_answer(response.body)
    await client.start(response.status, response.headers, has_part=True)
    await client.write(response.body, is_last=True)


async def _pass_stream(exchange: Exchange, client: ClientWriter, entry: HistoryEntry) -> None:
    """Passes a stream's events on to the client.

    Raises WorkerLost, unless the client has every event already.
    """
    try:
        while True:
            # While this waits, most chunks go straight to `write_at_once`.
            part = await exchange.read(client.write_at_once)
            is_last = exchange.finished
            entry.is_whole = is_last or part.endswith(DONE)
            entry.status = exchange.error_status or entry.status
            await client.write(part, is_last)
            if is_last:
                return
    except WorkerLost:
        if not entry.is_whole:
            raise
        await client.write(b"", is_last=True)
