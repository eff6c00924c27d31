"""Keeps all that the gateway has seen of its requests, and writes its access log."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from kvrelay.fleet.document import fleet_document, worker_document
from kvrelay.fleet.health import model_health
from kvrelay.fleet.recent_load import RecentLoad
from kvrelay.serving_api.openai_api import Headers
from kvrelay.serving_api.routes import Route
from kvrelay.telemetry import logs
from kvrelay.telemetry.metrics import model_of
from kvrelay.v1.fleet_pb2 import Worker
from kvrelay.v1.registry_pb2 import ListHandoffsResponse, WatchWorkersResponse
from kvrelay.v1.worker_pb2 import PromptUsage
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.monitoring import trends
from kvrelay_gateway.monitoring.history import HistoryEntry
from kvrelay_gateway.monitoring.pools import pools_by_model
from kvrelay_gateway.monitoring.traffic import Traffic
from kvrelay_gateway.routing.fleet import Fleet

log = logging.getLogger("kvrelay_gateway.access")

HISTORY_LENGTH = 30
# The status that counts a request whose client left, as in nginx.
_CLIENT_LEFT = 499


class Monitor:
    """Records each request, for the access log, /metrics, /fleet and /trends."""

    def __init__(self, fleet: Fleet, unlogged_paths: str | None = None) -> None:
        self.fleet = fleet
        self.trends = trends.Trends()
        # The whole fleet's, from the workers' heartbeats.
        self.recent_load = RecentLoad()
        # The latest requests that generate, and the latest of those that failed. Newest first.
        self.history: deque[HistoryEntry] = deque(maxlen=HISTORY_LENGTH)
        self.failures: deque[HistoryEntry] = deque(maxlen=HISTORY_LENGTH // 3)
        # By API, route, model and status.
        self.responses: Counter[tuple[str, str, str, str]] = Counter()
        self._traffic: dict[str, Traffic] = {}
        self._is_logged = logs.path_filter(unlogged_paths)

    @contextlib.contextmanager
    def request(
        self, api: str, route: Route, headers: Headers, request_id: str
    ) -> Iterator[HistoryEntry]:
        """Records the request when the block ends, however it does."""
        entry = HistoryEntry(api, route.name, headers, request_id)
        try:
            yield entry
        except ApiError as error:
            entry.status = error.status
            entry.error = error.for_log
            raise
        except Exception:
            entry.status = HTTPStatus.INTERNAL_SERVER_ERROR
            raise
        finally:
            entry.close()
            self._record(entry, route)

    def traffic_of(self, worker: Worker) -> Traffic:
        if (model := model_of(worker)) not in self._traffic:
            self._traffic[model] = Traffic(worker.max_model_len)
        return self._traffic[model]

    def traffic_by_model(self) -> dict[str, Traffic]:
        """Each model's counts.

        A model is listed before its first request, or Prometheus would see no increase for that
        one.
        """
        for view in self.fleet.views():
            self.traffic_of(view.worker)
        return self._traffic

    def count_background(self, worker: Worker, usage: PromptUsage) -> None:
        """Counts the tokens of a request that a worker finished after its client had left."""
        self.traffic_of(worker).count(usage)

    def hear(self, change: WatchWorkersResponse) -> None:
        """Takes a message of the registry's watch."""
        self.fleet.apply(change)
        self.recent_load.hear(change.members, time.monotonic())

    async def sample_trends(self) -> None:
        while True:
            await asyncio.sleep(trends.INTERVAL_S)
            self.recent_load.forget((view.member for view in self.fleet.views()), time.monotonic())
            self.trends.sample(self.traffic_by_model(), pools_by_model(self.fleet.views()))

    def fleet_document(self, handoffs: ListHandoffsResponse | None = None) -> dict[str, Any]:
        """The fleet as the registry lists it, plus which workers answer and which were lost."""
        fleet = self.fleet
        departures = self.fleet.departures
        document = fleet_document(fleet.members(), handoffs)
        for worker in document["workers"]:
            worker["answers"] = fleet.workers[worker["id"]].answers
        document["lost_workers"] = [
            worker_document(member) | {"lost_for_s": round(lost_for_s)}
            for member, lost_for_s in departures.lost()
        ]
        document["models"] = model_health(document, departures.missed_models())
        return document

    def _record(self, entry: HistoryEntry, route: Route) -> None:
        outcome = entry.outcome()
        status = _CLIENT_LEFT if outcome == "left" else int(entry.status)
        self.responses[entry.api, route.name, entry.model, str(status)] += 1
        if route.generates:
            self.history.appendleft(entry)
            if outcome == "failed":
                self.failures.appendleft(entry)
            if traffic := self._traffic.get(entry.model):
                traffic.responses += 1
                traffic.failures += outcome == "failed"
        if self._is_logged(route.name) and log.isEnabledFor(logging.INFO):
            log.info(route.name, extra=logs.about(entry.request_id, **entry.log_fields()))
