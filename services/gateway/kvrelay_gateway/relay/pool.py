"""The gateway's relay streams to all its decode workers."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import msgspec

from kvrelay.net.network import Network
from kvrelay.serving_api.openai_api import MODELS, Headers
from kvrelay.tasks import Tasks
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, Worker
from kvrelay_gateway.relay.adapters import AdapterKeeper
from kvrelay_gateway.relay.exchange import Exchange, Response, WorkerLost
from kvrelay_gateway.relay.start import UnsentStart
from kvrelay_gateway.relay.stream import RelayStream
from kvrelay_gateway.routing.fleet import Fleet, Placement
from kvrelay_gateway.routing.load import RequestLoad
from kvrelay_gateway.routing.target import Request
from kvrelay_gateway.routing.worker_view import WorkerView

_MAINTAIN_INTERVAL_S = 0.5

# Takes the usage of a request that a worker has finished after its client left.
OnBackground = Callable[[Worker, pb.PromptUsage], None]


class RelayPool:
    """Keeps one relay stream open to each decode worker that this gateway has sent a request."""

    def __init__(self, fleet: Fleet, network: Network, on_background: OnBackground) -> None:
        self._on_background = on_background
        self.fleet = fleet
        self.network = network
        self.closed = False
        self._streams: dict[WorkerView, RelayStream] = {}
        self._tasks = Tasks()
        self.adapters = AdapterKeeper(fleet, network, self._tasks)

    def send(
        self,
        request: Request,
        placement: Placement,
        journal: bytes = b"",
        lost_workers: int = 0,
        stands_by: bool = False,
    ) -> Exchange:
        """Queues the request for the chosen decode worker. The caller closes the exchange."""
        start = UnsentStart(request, placement, journal, lost_workers, stands_by)
        return self._stream_to(placement.decode).open(start, RequestLoad(self.fleet, placement))

    async def ask(self, view: WorkerView, request: Request) -> Response | None:
        """One worker's whole response to a request with no prompt. None if the worker is lost."""
        exchange = self.send(request, Placement(view, [], None))
        with contextlib.closing(exchange), contextlib.suppress(WorkerLost):
            return await exchange.read_response()
        return None

    async def list_models(self, headers: Headers) -> Response:
        """Merges /v1/models from one worker for each set of models.

        If no worker answers, the response has no headers.
        """
        groups: dict[frozenset[str], list[WorkerView]] = {}
        for view in self.fleet.decoders():
            groups.setdefault(view.models, []).append(view)
        request = Request("GET", MODELS, headers)
        responses = await asyncio.gather(*(self._ask_any(g, request) for g in groups.values()))
        cards: dict[str, Any] = {}
        response = Response(HTTPStatus.OK, [], b"", False)
        for response in filter(None, responses):
            if response.status != HTTPStatus.OK:
                return response
            for card in msgspec.json.decode(response.body)["data"]:
                cards.setdefault(card["id"], card)
        body = msgspec.json.encode({"object": "list", "data": list(cards.values())})
        others = [header for header in response.headers if header[0] != b"content-length"]
        size = [(b"content-length", b"%d" % len(body))] if others else []
        return replace(response, headers=others + size, body=body)

    async def maintain(self) -> None:
        """Retires the streams to workers that are gone or now prefill, and reopens broken ones.

        It also tells workers what they cannot see: others' adapters, and who could succeed them.
        """
        while True:
            await asyncio.sleep(_MAINTAIN_INTERVAL_S)
            self.fleet.forget_unlisted()
            self._review_streams()
            if not self.closed:
                self.adapters.tell_workers()

    async def close(self) -> None:
        self.closed = True
        await self._tasks.cancel()

    def _review_streams(self) -> None:
        for view in list(self._streams):
            if view not in self.fleet or view.role != ROLE_DECODE:
                self._streams.pop(view).retire()
            elif not self.closed:
                stream = self._stream_to(view)
                if view.draining:
                    stream.tell_of_successors()

    async def _ask_any(self, views: list[WorkerView], request: Request) -> Response | None:
        # A model's card has its length limit, and the fleet serves up to the longest.
        for view in sorted(views, key=lambda w: (w.health, -w.worker.max_model_len)):
            if response := await self.ask(view, request):
                return response
        return None

    def _take_worker_event(self, view: WorkerView, event: pb.Event) -> None:
        """Takes an event of no exchange: a background request's usage, or a cached prompt."""
        if event.HasField("usage"):
            self._on_background(view.worker, event.usage)
        elif event.HasField("cached_prompt"):
            prompt = event.cached_prompt
            self.fleet.remember(list(prompt.prefix_hashes), view, prompt.prefilled_by)
            self.fleet.conversations.note(prompt.conversation, view.version)

    def _stream_to(self, view: WorkerView) -> RelayStream:
        stream = self._streams.get(view)
        if stream is None or stream.ended:
            on_worker_event = functools.partial(self._take_worker_event, view)
            stream = RelayStream(view, self.network, on_worker_event)
            self._streams[view] = stream
            self._tasks.spawn(stream.run())
        return stream
