"""Lets any gateway find the responses that vLLM's store keeps, which are on one worker alone."""

import asyncio
import secrets
from typing import Any

import msgspec

from kvrelay.serving_api.routes import response_id_prefix
from kvrelay_worker.frontend.request import asgi
from kvrelay_worker.frontend.request.relayed_request import RelayedRequest


class _Fields(msgspec.Struct):
    request_id: str | None = None
    background: bool | None = None


_read_fields = msgspec.json.Decoder(_Fields, strict=False).decode


async def create(app: Any, request: RelayedRequest, worker_id: str) -> None:
    """Serves POST /v1/responses. For a background one, it returns when that has ended."""
    try:
        fields = _read_fields(request.start.body)
    except ValueError:
        await asgi.play(app, request)  # vLLM says best what is wrong with it.
        return
    # A stream that has moved here keeps the id that its client knows.
    response_id = fields.request_id or request.journal.first_id()
    response_id = response_id or response_id_prefix(worker_id) + secrets.token_hex(12)
    rest = request.start.body.lstrip()[1:].lstrip()
    if fields.request_id is None and not rest.startswith(b"}"):
        request.start.body = b'{"request_id":%s,%s' % (msgspec.json.encode(response_id), rest)
    request.is_background = bool(fields.background)
    await asgi.play(app, request)
    if task := app.state.openai_serving_responses.background_tasks.get(response_id):
        await asyncio.wait([task])  # So that it counts as running, and a drain waits for it.
