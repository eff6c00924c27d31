"""The routes that the gateway answers from what it knows, without asking a worker."""

import time
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from kvrelay.discovery.reader import RegistryReader
from kvrelay.fleet.recent_load import MAX_WINDOW_S
from kvrelay.replay.trace import write_trace
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.api.own_reply import Reply
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.monitoring.monitor import Monitor

# Probes, browsers and Prometheus send no key.
OPEN_PAGES = ("/", "/health", "/ready", "/ping", "/load", "/metrics", "/targets")
PAGES = (*OPEN_PAGES, "/fleet", "/trends", "/trace")
_Window = Annotated[float, msgspec.Meta(gt=0, le=MAX_WINDOW_S)]


def _status_page() -> bytes:
    """The status page, with its style and script inlined so that it works under any path prefix."""
    folder = resources.files("kvrelay_gateway.api") / "status_page"
    page, style, script = (
        (folder / f"status.{kind}").read_bytes() for kind in ("html", "css", "js")
    )
    return page.replace(b"/* status.css */", style).replace(b"/* status.js */", script)


_STATUS_PAGE = _status_page()


@dataclass
class Pages:
    """Answers the routes for probes, Prometheus and operators."""

    monitor: Monitor
    metrics: CollectorRegistry
    admission: Admission
    registry: RegistryReader

    async def get(self, path: str, query: bytes) -> Reply:
        """The reply for one of PAGES. Raises ApiError."""
        if path == "/":
            return Reply(_STATUS_PAGE, content_type="text/html; charset=utf-8")
        if path == "/metrics":
            return Reply(generate_latest(self.metrics), content_type=CONTENT_TYPE_LATEST)
        if path == "/trace":
            trace = self._trace(dict(parse_qsl(query.decode("latin-1"))))
            return Reply(trace, content_type="application/jsonl")
        return Reply(msgspec.json.encode(await self._document(path, query)))

    async def _document(self, path: str, query: bytes) -> Any:
        match path:
            case "/ready" | "/ping":
                return self._ready(dict(parse_qsl(query.decode("latin-1"))).get("model"))
            case "/load":
                return {"server_load": self.admission.num_requests()}
            case "/targets":
                return self._targets()
            case "/trends":
                return self.monitor.trends.document()
            case "/fleet":
                return await self._fleet()
        return {"status": "alive"}

    def _ready(self, model: str | None) -> dict[str, Any]:
        """Answers a readiness probe. Raises ApiError unless a decode worker of `model` is ready.

        If the probe names no model, any will do: one model's loss must not take the gateway out of
        use.
        """
        fleet = self.monitor.fleet
        usable = (view for view in fleet.decoders() if view.answers is not False)
        if not any(model is None or model in view.models for view in usable):
            of_model = "" if model is None else f" for `{model}`"
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, f"No decode worker{of_model} is ready.")
        if down := fleet.down_models():
            return {"status": "ready", "down": down}
        return {"status": "ready"}

    def _trace(self, query: dict[str, str]) -> bytes:
        """A model's recent load, over all gateways, as a trace. Raises ApiError."""
        fleet = self.monitor.fleet
        if not (model := fleet.first_name(query.get("model", ""))):
            raise ApiError(HTTPStatus.NOT_FOUND, "Name one of the fleet's models, as ?model=NAME.")
        try:
            window_s = msgspec.convert(query.get("seconds", MAX_WINDOW_S), _Window, strict=False)
        except ValueError:
            message = f"`seconds` must be a number over 0, and at most {MAX_WINDOW_S}."
            raise ApiError(HTTPStatus.BAD_REQUEST, message, "seconds") from None
        since_s = time.monotonic() - window_s
        return write_trace(self.monitor.recent_load.arrivals(model, fleet.members(), since_s))

    def _targets(self) -> list[dict[str, Any]]:
        """The workers' metrics addresses, for Prometheus's `http_sd_configs`.

        Data-parallel workers may share one.
        """
        endpoints = {member.worker.metrics_endpoint for member in self.monitor.fleet.members()}
        return [{"targets": [endpoint]} for endpoint in sorted(endpoints - {""})]

    async def _fleet(self) -> dict[str, Any]:
        handoffs = await self.registry.handoffs()
        monitor = self.monitor
        return monitor.fleet_document(handoffs) | {
            "requests": [entry.document() for entry in monitor.history],
            "failed_requests": [entry.document() for entry in monitor.failures],
            "time_unix_ms": round(time.time() * 1000),
        }
