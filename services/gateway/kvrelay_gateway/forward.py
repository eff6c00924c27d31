"""One request's whole course through the gateway. The HTTP and gRPC APIs both call `forward`."""

import asyncio
from typing import Protocol

from kvrelay.openai_api import DONE, Headers
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.history import HistoryEntry
from kvrelay_gateway.relay.exchange import Exchange, WorkerLost
from kvrelay_gateway.relay.pool import RelayPool, Request
from kvrelay_gateway.relay.retries import Retries
from kvrelay_gateway.routing.body import read_model_and_prefix
from kvrelay_gateway.routing.fleet import Choice

# A larger body is read on a thread, since it would hold up every stream.
_INLINE_BODY_BYTES = 1 << 20


class ClientWriter(Protocol):
    """Sends a response to the client that asked for it, over HTTP or gRPC."""

    async def start(self, status: int, headers: Headers) -> None:
        """Begins the response. It is called once, however many workers the request takes."""

    async def write(self, part: bytes, is_last: bool) -> None:
        """Sends a part of the body, and waits while the client is behind."""

    def write_at_once(self, part: bytes) -> bool:
        """Sends a part without waking the request's task, or returns False to get it by `write`."""


async def forward(
    request: Request, client: ClientWriter, pool: RelayPool, entry: HistoryEntry
) -> None:
    """Has a decode worker answer the client. Raises ApiError, even after `client.start`."""
    try:
        if len(request.body) < _INLINE_BODY_BYTES:
            model, prefix = read_model_and_prefix(request.body)
        else:
            model, prefix = await asyncio.to_thread(read_model_and_prefix, request.body)
        retries = Retries(pool, model, prefix)
        while isinstance(step := await retries.next_step(), Choice):
            entry.note_sent(step.decode.worker.id)
            exchange = pool.send(request, step, retries.journal, retries.lost_workers, entry.origin)
            try:
                await exchange.started()
                if exchange.is_stream:
                    if not retries.client_is_streaming:
                        entry.status, retries.client_is_streaming = exchange.status, True
                        await client.start(exchange.status, exchange.headers)
                    return await _pass_stream(exchange, client)
                # The client gets it only when it is whole, so a retry can start afresh.
                retries.note_response(await exchange.read_response())
            except WorkerLost as lost:
                retries.note_loss(lost, exchange)  # The next worker goes on from the journal.
            finally:
                entry.stages = exchange.stages
                exchange.close()
        entry.status = step.status
        await client.start(step.status, step.headers)
        await client.write(step.body, is_last=True)
    except ApiError as error:
        entry.status = error.status
        raise


async def _pass_stream(exchange: Exchange, client: ClientWriter) -> None:
    """Raises WorkerLost, unless the client has every event already."""
    part = b""
    try:
        while True:
            # While this waits, most chunks go straight to `write_at_once`.
            part = await exchange.read(client.write_at_once)
            await client.write(part, is_last=(is_last := exchange.finished))
            if is_last:
                return
    except WorkerLost:
        if not part.endswith(DONE):
            raise
        await client.write(b"", is_last=True)
