"""Sends a request to the fleet. The HTTP and the gRPC API both come through here."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec

from kvrelay import routes
from kvrelay.tasks import Tasks
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.registry_pb2 import WatchWorkersResponse
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.relay import WINDOW_BYTES, Exchange, Link, WorkerLost
from kvrelay_gateway.routing import Choice, Fleet, WorkerView

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: routes.Headers
    body: bytes = b""


class _Named(msgspec.Struct):
    model: str | None = None


_read_name = msgspec.json.Decoder(_Named).decode


def model_of(body: bytes) -> str | None:
    """Skips over the rest of the body, which only the worker parses."""
    try:
        return _read_name(body).model or ""
    except (ValueError, RecursionError):
        return _model_of_loose_json(body)


def _model_of_loose_json(body: bytes) -> str | None:
    """vLLM also takes what Python's parser does, such as NaN, lone surrogates and UTF-16."""
    try:
        model = json.loads(body).get("model") or ""
    except (ValueError, RecursionError, AttributeError):
        return None
    return model if isinstance(model, str) else None


def lost_worker_error(lost: WorkerLost) -> ApiError:
    return ApiError(HTTPStatus.BAD_GATEWAY, f"The decode worker was lost mid-answer: {lost}.")


class Router:
    def __init__(self) -> None:
        self.fleet = Fleet()
        self._links: dict[WorkerView, Link] = {}
        self._tasks = Tasks()

    def apply(self, change: WatchWorkersResponse) -> None:
        for gone in self.fleet.apply(change):
            if link := self._links.pop(gone, None):
                link.retire()

    async def send(self, request: Request) -> Exchange:
        """Returns once a response has begun. Raises ApiError."""
        model = model_of(request.body)
        tried: list[WorkerView] = []
        while True:
            choice = self.fleet.choose(model, tried)
            try:
                return await self._try(choice, request)
            except WorkerLost as lost:
                log.warning("%s did not answer: %s", choice.decode.worker.id, lost)
                tried.append(choice.decode)

    async def models(self, headers: routes.Headers) -> tuple[int, bytes]:
        """vLLM's own list, from one worker for each set of names, merged."""
        groups: dict[frozenset[str], list[WorkerView]] = {}
        for view in self.fleet.decoders():
            groups.setdefault(view.models, []).append(view)
        request = Request("GET", routes.MODELS, headers)
        cards: dict[str, Any] = {}
        for answer in await asyncio.gather(*(self._ask_any(g, request) for g in groups.values())):
            if answer and answer[0] != HTTPStatus.OK:
                return answer
            for card in msgspec.json.decode(answer[1])["data"] if answer else ():
                cards.setdefault(card["id"], card)
        return HTTPStatus.OK, msgspec.json.encode({"object": "list", "data": list(cards.values())})

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _ask_any(self, views: list[WorkerView], request: Request) -> tuple[int, bytes] | None:
        for view in views:
            with contextlib.suppress(WorkerLost):
                exchange = await self._try(Choice(view, [], None), request)
                with contextlib.closing(exchange):
                    return exchange.status, await exchange.read_all()
        return None

    async def _try(self, choice: Choice, request: Request) -> Exchange:
        start = pb.Start(
            method=request.method,
            path=request.path,
            headers=[pb.Header(name=name, value=value) for name, value in request.headers],
            body=request.body,
            prefill_peers=[_peer(view) for view in choice.prefills],
            no_peer_reason=choice.no_prefill_reason or "",
            window_bytes=WINDOW_BYTES,
        )
        prefilled, decoded = _add_load(choice.prefills[:1]), _add_load([choice.decode])

        def unload() -> None:
            prefilled()
            decoded()

        exchange = self._link(choice.decode).open(start, prefilled)
        exchange.on_close = unload
        try:
            await exchange.started()
        except BaseException:
            exchange.close()
            raise
        return exchange

    def _link(self, view: WorkerView) -> Link:
        link = self._links.get(view)
        if link is None or link.ended:
            link = self._links[view] = Link(view.worker.endpoint)
            self._tasks.spawn(link.run())
        return link


def _peer(view: WorkerView) -> pb.PrefillPeer:
    worker = view.worker
    return pb.PrefillPeer(id=worker.id, incarnation=worker.incarnation, endpoint=worker.endpoint)


def _add_load(views: list[WorkerView]) -> Callable[[], None]:
    """Returns what takes the load off again, which is safe to call twice."""
    for view in views:
        view.in_flight += 1

    def remove() -> None:
        while views:
            views.pop().in_flight -= 1

    return remove
