"""Serves /docs and /openapi.json, with a copy of Swagger UI, so that they need no internet."""

import asyncio
import contextlib
import functools
from http import HTTPStatus
from importlib import metadata, resources
from pathlib import Path

import msgspec

from kvrelay.serving_api.openai_api import OPENAPI
from kvrelay.telemetry.metrics import model_of
from kvrelay_gateway.api.openapi import Json, gateway_openapi
from kvrelay_gateway.api.own_reply import HTML, Reply
from kvrelay_gateway.api.own_routes import DOCS_FILES
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.relay.exchange import Response
from kvrelay_gateway.relay.pool import RelayPool
from kvrelay_gateway.routing.target import Request
from kvrelay_gateway.routing.worker_view import WorkerView

_PAGE = (resources.files("kvrelay_gateway.api") / "docs.html").read_bytes()
_CACHE_FOR_A_DAY = [(b"cache-control", b"max-age=86400")]
_TIMEOUT_S = 10


class Docs:
    """Asks one decode worker of each model for vLLM's schemas, and keeps the result."""

    def __init__(self, pool: RelayPool) -> None:
        self._pool = pool
        # The document, and the incarnations that it came from. Empty: they serve no docs.
        self._document = b""
        self._sources: set[tuple[str, str]] | None = None
        # These routes need no key, so their callers must not each cost a worker's time.
        self._asking = asyncio.Lock()

    async def get(self, path: str) -> Reply:
        """The reply for the document, a page that shows it, or that page's files."""
        if path in DOCS_FILES:
            return Reply(_swagger_file(path), HTTPStatus.OK, DOCS_FILES[path], _CACHE_FOR_A_DAY)
        async with self._asking:
            await self._refresh()
        if not self._document:
            raise ApiError(HTTPStatus.NOT_FOUND, "The workers have --disable-fastapi-docs.")
        return Reply(self._document) if path == OPENAPI else Reply(_PAGE, content_type=HTML)

    async def _refresh(self) -> None:
        usable = (view for view in self._pool.fleet.decoders() if view.answers is not False)
        views = {model_of(view.worker): view for view in usable}.values()
        sources = {(view.worker.id, view.worker.incarnation) for view in views}
        if sources == self._sources:
            return
        responses = await asyncio.gather(*map(self._ask, views))
        is_disabled = views and all(r and r.status == HTTPStatus.NOT_FOUND for r in responses)
        documents = list(filter(None, map(_parse, responses)))
        self._document = b"" if is_disabled else msgspec.json.encode(gateway_openapi(documents))
        self._sources = sources if all(responses) else None

    async def _ask(self, view: WorkerView) -> Response | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                return await self._pool.ask(view, Request("GET", OPENAPI, []))
        return None


def _parse(response: Response | None) -> Json | None:
    if response and response.status == HTTPStatus.OK:
        with contextlib.suppress(msgspec.DecodeError):
            document = msgspec.json.decode(response.body, type=Json)
            return document if "paths" in document else None
    return None


@functools.cache
def _swagger_file(path: str) -> bytes:
    """Reads it from swagger-ui-py's folder. Importing that package would also load Jinja."""
    file = metadata.distribution("swagger-ui-py").locate_file(f"swagger_ui{path}")
    return Path(str(file)).read_bytes()
