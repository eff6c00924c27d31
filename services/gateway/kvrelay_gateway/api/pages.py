"""The routes that the gateway answers itself, for probes, Prometheus and operators."""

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
from kvrelay.net.network import Network
from kvrelay.replay.trace import write_trace
from kvrelay.serving_api.openai_api import OPENAPI
from kvrelay_gateway.api.admission import Admission
from kvrelay_gateway.api.docs import Docs
from kvrelay_gateway.api.own_reply import HTML, Reply
from kvrelay_gateway.api.own_routes import DOCS_FILES, DOCS_PAGES
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.monitoring.monitor import Monitor
from kvrelay_gateway.monitoring.request_log import NUM_REMEMBERED

_SCRIPTS = ("dom.js", "models.js", "requests.js", "status.js")
_Window = Annotated[float, msgspec.Meta(gt=0, le=MAX_WINDOW_S)]


def _status_page() -> bytes:
    """The status page, with its style and scripts inlined so that it works under any prefix."""
    folder = resources.files("kvrelay_gateway.api") / "status_page"
    style = (folder / "status.css").read_bytes()
    scripts = b"".join((folder / name).read_bytes() for name in _SCRIPTS)
    page = (folder / "status.html").read_bytes()
    return page.replace(b"/* status.css */", style).replace(b"/* scripts */", scripts)


_STATUS_PAGE = _status_page()


@dataclass
class Pages:
    """Answers the gateway's own routes. `cluster` has its credentials for the registry."""

    monitor: Monitor
    metrics: CollectorRegistry
    admission: Admission
    registry: RegistryReader
    cluster: Network
    docs: Docs

    async def get(self, path: str, query_string: bytes) -> Reply:
        """The reply for one of PAGES. Raises ApiError."""
        query = dict(parse_qsl(query_string.decode("latin-1")))
        if path == "/":
            return Reply(_STATUS_PAGE, content_type=HTML)
        if path == "/metrics":
            return Reply(generate_latest(self.metrics), content_type=CONTENT_TYPE_LATEST)
        if path == "/trace":
            return Reply(self._trace(query), content_type="application/jsonl")
        if path in (OPENAPI, *DOCS_PAGES, *DOCS_FILES):
            return await self.docs.get(path)
        return Reply(msgspec.json.encode(await self._document(path, query)))

    async def _document(self, path: str, query: dict[str, str]) -> Any:
        match path:
            case "/ready" | "/ping":
                return self._ready(query.get("model"))
            case "/requests":
                return self._requests(query.get("id", ""))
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

    def _requests(self, wanted: str) -> dict[str, Any]:
        if not wanted:
            raise ApiError(HTTPStatus.BAD_REQUEST, "Name a request, as ?id=ID.", "id")
        if not (found := self.monitor.requests.find(wanted)):
            message = (
                f"None of this gateway's last {NUM_REMEMBERED:,} requests has that id."
                " Ask the other gateways, or search their logs."
            )
            raise ApiError(HTTPStatus.NOT_FOUND, message, "id")
        return {"requests": found}

    async def _fleet(self) -> dict[str, Any]:
        handoffs = await self.registry.handoffs()
        refusal = await self.registry.refusal(self.cluster) if handoffs is None else None
        return {
            **self.monitor.fleet_document(handoffs),
            **self.monitor.requests.document(),
            "registry_refusal": refusal,
            "time_unix_ms": round(time.time() * 1000),
        }
