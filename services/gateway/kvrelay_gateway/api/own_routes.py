"""The routes that the gateway answers itself, as its dispatch and its /docs both know them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.serving_api.openai_api import OPENAPI


@dataclass(frozen=True)
class Page:
    """One route that takes GET."""

    # What /docs says of it. Empty: it only serves another page, and is not listed.
    summary: str = ""
    # It needs no API key, since probes, browsers and Prometheus send none.
    is_open: bool = False
    # What each parameter of its query means.
    query: Mapping[str, str] = field(default_factory=dict)


_READY = Page(
    "200 if a decode worker is ready and answers, or else 503",
    is_open=True,
    query={"model": "Ask only about this model."},
)
# /redoc is there because vLLM has it.
DOCS_PAGES = ("/docs", "/redoc")
DOCS_FILES = {
    "/static/swagger-ui-bundle.js": "text/javascript",
    "/static/swagger-ui.css": "text/css",
}

PAGES = {
    "/": Page("The status page", is_open=True),
    "/health": Page("200 while the gateway is alive", is_open=True),
    "/ready": _READY,
    "/ping": _READY,
    "/load": Page("How many requests the gateway holds", is_open=True),
    "/metrics": Page("Metrics for Prometheus", is_open=True),
    "/targets": Page("The workers' metrics addresses, for Prometheus", is_open=True),
    "/fleet": Page("Each model's health, the workers, the live handoffs and recent requests"),
    "/requests": Page(
        "Where a running or recent request's time went",
        query={"id": "Its X-KVRelay-Request-Id, its X-Request-Id or its trace's id."},
    ),
    "/trace": Page(
        "The sizes and times of a model's latest prompts, for `kvrelay balance --trace`",
        query={"model": "Needed if there are several.", "seconds": "How far back to go."},
    ),
    "/trends": Page(),
    **dict.fromkeys((OPENAPI, *DOCS_PAGES, *DOCS_FILES), Page(is_open=True)),
}
