"""Keeps all that the gateway has seen of its requests, and writes its access log."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec

from kvrelay.fleet.document import fleet_document, worker_document
from kvrelay.fleet.health import model_health
from kvrelay.fleet.recent_load import RecentLoad
from kvrelay.serving_api.openai_api import Headers
from kvrelay.serving_api.routes import Route
from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay.v1.registry_pb2 import ListHandoffsResponse, WatchWorkersResponse
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.monitoring import trends
from kvrelay_gateway.monitoring.access_log import AccessLog
from kvrelay_gateway.monitoring.history import MAX_TEXT, HistoryEntry
from kvrelay_gateway.monitoring.pools import pools_by_model
from kvrelay_gateway.monitoring.request_log import RequestLog
from kvrelay_gateway.monitoring.traffic import Traffic
from kvrelay_gateway.routing.fleet import Fleet

# The status that counts a request whose client left, as in nginx.
_CLIENT_LEFT = 499
_TOO_MANY_REQUESTS = 429


class _Recording(msgspec.Struct):
    """The block in which a request runs. An error that ends it becomes the request's status."""

    entry: HistoryEntry
    route: Route
    on_end: Callable[[HistoryEntry, Route], None]

    def __enter__(self) -> HistoryEntry:
        return self.entry

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ApiError):
            self.entry.status = error.status
            self.entry.error = error.for_log
        elif isinstance(error, Exception):
            self.entry.status = HTTPStatus.INTERNAL_SERVER_ERROR
        self.on_end(self.entry, self.route)


class Monitor:
    """Records each request, for the access log, /metrics, /fleet and /trends."""

    def __init__(self, fleet: Fleet, unlogged_paths: str | None = None) -> None:
        self.fleet = fleet
        self.trends = trends.Trends()
        # The whole fleet's, from the workers' heartbeats.
        self.recent_load = RecentLoad()
        self.requests = RequestLog()
        self.access_log = AccessLog(unlogged_paths)
        # By API, route, model and status.
        self.responses: Counter[tuple[str, str, str, str]] = Counter()
        self._traffic: dict[str, Traffic] = {}

    def request(self, api: str, route: Route, headers: Headers, request_id: str) -> _Recording:
        """Records the request when the block ends, however it does."""
        entry = HistoryEntry(api, route.name, headers, request_id)
        if route.generates:
            self.requests.running[request_id] = entry
        return _Recording(entry, route, self._record)

    def traffic_of(self, worker: Worker) -> Traffic:
        if (model := model_of(worker)) not in self._traffic:
            self._traffic[model] = Traffic(worker.max_model_len)
        return self._traffic[model]

    def traffic_by_model(self) -> dict[str, Traffic]:
        """Each model's counts.

        A model is listed from when a worker joins, or Prometheus would miss its first request.
        """
        return self._traffic

    def count_background(self, worker: Worker, usage: PromptUsage) -> None:
        """Counts the tokens of a request that a worker finished after its client had left."""
        self.traffic_of(worker).count(usage)

    def hear(self, change: WatchWorkersResponse) -> None:
        """Takes a message of the registry's watch."""
        fleet = self.fleet
        unlisted = [m for m in change.members if m.worker.id not in fleet.workers]
        newcomers = [m for m in unlisted if not fleet.departures.is_missing(m.worker.id)]
        fleet.apply(change)
        for member in newcomers:
            if member.worker.id in fleet.workers:  # It is not still starting.
                fleet.departures.replace_one(member)
                self.traffic_of(member.worker)
        self.recent_load.hear(change.members, time.monotonic())

    async def sample_trends(self) -> None:
        while True:
            await asyncio.sleep(trends.INTERVAL_S)
            self.recent_load.forget((view.member for view in self.fleet.views()), time.monotonic())
            self.trends.sample(self.traffic_by_model(), pools_by_model(self.fleet.views()))

    def fleet_document(self, handoffs: ListHandoffsResponse | None = None) -> dict[str, Any]:
        """The fleet as the registry lists it, plus what only a gateway knows of it."""
        fleet = self.fleet
        departures = self.fleet.departures
        document = fleet_document([*fleet.members(), *fleet.starting.values()], handoffs)
        for worker in document["workers"]:
            view = fleet.workers[worker["id"]]
            worker["answers"] = view.answers
            worker["adapter_error"] = view.adapter_error or None
        document["lost_workers"] = [
            worker_document(loss.member)
            | {"lost_for_s": round(age_s), "replaced": loss.is_replaced}
            for loss, age_s in departures.lost()
        ]
        last_minute = {
            model: self.trends.last_minute(model, traffic)
            for model, traffic in self.traffic_by_model().items()
        }
        document["models"] = model_health(document, departures.missed_models(), last_minute)
        return document

    def _record(self, entry: HistoryEntry, route: Route) -> None:
        """Counts a request that has ended, ends its span, and logs it."""
        self.requests.running.pop(entry.request_id, None)
        if entry.status == _TOO_MANY_REQUESTS and not entry.model:
            entry.model = self.fleet.first_name("")  # A full gateway reads no body.
        record = entry.record()
        status = _CLIENT_LEFT if record.outcome == "left" else record.status
        self.responses[entry.api, route.name, entry.model, str(status)] += 1
        if route.generates:
            self.requests.add(record)
            self._count(entry.model, status)
        is_logged = self.access_log.wants(route.name)
        if not (is_logged or record.trace_id):
            return
        fields = record.fields(entry.named_model[:MAX_TEXT])
        if record.trace_id:
            entry.span.end(None, record.outcome == "failed", route=route.name, **fields)
        if is_logged:
            self.access_log.add(route.name, fields)

    def _count(self, model: str, status: int) -> None:
        """Counts a response for its model. A refusal for an unknown one counts for them all."""
        is_refused = status == _TOO_MANY_REQUESTS
        for name in self._traffic if is_refused and not model else (model,):
            if traffic := self._traffic.get(name):
                traffic.responses += 1
                traffic.refusals += is_refused
                traffic.failures += status >= 500
