"""One request's whole course through the gateway. The HTTP and gRPC APIs both call `forward`."""

import asyncio
from typing import Protocol

from kvrelay.openai_api import DONE, Headers
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.history import HistoryEntry
from kvrelay_gateway.relay.exchange import WorkerLost
from kvrelay_gateway.relay.pool import RelayPool, Request
from kvrelay_gateway.relay.retries import Retries
from kvrelay_gateway.routing.body import read_model_and_prefix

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
        retries, part = Retries(pool), b""
        while True:
            choice = await retries.choose_workers(model, prefix)
            entry.note_sent(choice.decode.worker.id)
            exchange = pool.send(request, choice, retries.journal, entry.origin)
            try:
                await exchange.started()
                if not retries.client_is_streaming:
                    entry.status = exchange.status
                    if not exchange.is_stream:
                        # The client gets it only when it is whole, so a retry can start afresh.
                        body = await exchange.read_all()
                        await client.start(exchange.status, exchange.headers)
                        return await client.write(body, is_last=True)
                    await client.start(exchange.status, exchange.headers)
                    retries.client_is_streaming = True
                elif not exchange.is_stream:
                    raise retries.migration_error(f"the next one answered {exchange.status}")
                while not exchange.finished:
                    # While this waits, most chunks go straight to `write_at_once`.
                    part = await exchange.read(client.write_at_once)
                    await client.write(part, is_last=exchange.finished)
                return None
            except WorkerLost as lost:
                if part.endswith(DONE):  # The client has every event already.
                    return await client.write(b"", is_last=True)
                retries.note_loss(lost, exchange)  # The next worker goes on from the journal.
            finally:
                entry.stages = exchange.stages
                exchange.close()
    except ApiError as error:
        entry.status = error.status
        raise
