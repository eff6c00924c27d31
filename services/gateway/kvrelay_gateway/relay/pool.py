"""Opens exchanges with the fleet's decode workers, and keeps the links that carry them."""

import asyncio
import contextlib
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec

from kvrelay import openai_api
from kvrelay.network import Network
from kvrelay.tasks import Tasks
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import Origin
from kvrelay_gateway.history import History
from kvrelay_gateway.relay.stream import WINDOW_BYTES, Exchange, Link, WorkerLost
from kvrelay_gateway.routing.fleet import Choice, Fleet
from kvrelay_gateway.routing.worker_view import WorkerView

_TEND_INTERVAL_S = 0.5


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: openai_api.Headers
    body: bytes = b""


class Router:
    def __init__(self, network: Network, policy: str) -> None:
        self.fleet = Fleet(policy=policy)
        self.network = network
        self.history = History()
        self.closed = False
        self._links: dict[WorkerView, Link] = {}
        self._tasks = Tasks()

    async def tend_links(self) -> None:
        """Retires the links to workers that are gone, and tries those that broke again."""
        while True:
            await asyncio.sleep(_TEND_INTERVAL_S)
            self.fleet.forget_unlisted()
            for view in list(self._links):
                if view not in self.fleet:
                    self._links.pop(view).retire()
                elif not self.closed:
                    self._link(view)

    async def open(
        self, choice: Choice, request: Request, journal: bytes = b"", origin: Origin | None = None
    ) -> Exchange:
        """Returns once a response has begun. Raises WorkerLost."""
        start = pb.Start(
            method=request.method,
            path=request.path,
            body=request.body,
            prefill_peers=[_peer(view) for view in choice.prefills],
            no_peer_reason=choice.no_prefill_reason or "",
            window_bytes=WINDOW_BYTES,
            journal=journal,
            origin=origin,
            prefill_saturated=bool(choice.prefills) and choice.prefills[0].saturated,
        )
        for name, value in request.headers:
            start.headers.add(name=name, value=value)
        load = _Load(self.fleet, choice)
        exchange = self._link(choice.decode).open(start, load.prefilled, load.ended)
        try:
            await exchange.started()
        except BaseException:
            exchange.close()
            raise
        return exchange

    async def models(self, headers: openai_api.Headers) -> tuple[int, bytes]:
        """vLLM's own list, from one worker for each set of names, merged."""
        groups: dict[frozenset[str], list[WorkerView]] = {}
        for view in self.fleet.decoders():
            groups.setdefault(view.models, []).append(view)
        request = Request("GET", openai_api.MODELS, headers)
        cards: dict[str, Any] = {}
        for answer in await asyncio.gather(*(self._ask_any(g, request) for g in groups.values())):
            if answer and answer[0] != HTTPStatus.OK:
                return answer
            for card in msgspec.json.decode(answer[1])["data"] if answer else ():
                cards.setdefault(card["id"], card)
        return HTTPStatus.OK, msgspec.json.encode({"object": "list", "data": list(cards.values())})

    async def close(self) -> None:
        self.closed = True
        await self._tasks.cancel()

    async def _ask_any(self, views: list[WorkerView], request: Request) -> tuple[int, bytes] | None:
        for view in sorted(views, key=WorkerView.doubt):
            with contextlib.suppress(WorkerLost):
                exchange = await self.open(Choice(view, [], None), request)
                with contextlib.closing(exchange):
                    return exchange.status, await exchange.read_all()
        return None

    def _link(self, view: WorkerView) -> Link:
        link = self._links.get(view)
        if link is None or link.ended:

            def answered() -> None:
                view.answers = True

            link = self._links[view] = Link(view.worker.endpoint, self.network, answered)
            self._tasks.spawn(_run(link, view))
        return link


async def _run(link: Link, view: WorkerView) -> None:
    await link.run()
    view.answers = False


def _peer(view: WorkerView) -> pb.PrefillPeer:
    worker = view.worker
    return pb.PrefillPeer(id=worker.id, incarnation=worker.incarnation, endpoint=worker.endpoint)


class _Load:
    """What one exchange puts on its workers, and leaves in their caches."""

    def __init__(self, fleet: Fleet, choice: Choice) -> None:
        self._fleet, self._choice = fleet, choice
        choice.decode.in_flight += 1
        self._queued_at = next(iter(choice.prefills), None)
        if view := self._queued_at:
            self._tokens = choice.prefix.num_tokens - view.cached_tokens(choice.prefix)
            view.in_flight += 1
            view.tokens_in_flight += self._tokens

    def prefilled(self, worker_id: str) -> None:
        choice = self._choice
        for view in choice.decode, *(p for p in choice.prefills if p.worker.id == worker_id):
            self._fleet.remember(view, choice.prefix)
        self._dequeue()

    def ended(self) -> None:
        self._choice.decode.in_flight -= 1
        self._dequeue()

    def _dequeue(self) -> None:
        if view := self._queued_at:
            self._queued_at = None
            view.in_flight -= 1
            view.tokens_in_flight -= self._tokens
