"""The gateway's OpenAPI document: its own routes, and those of vLLM's that it relays. No I/O."""

import re
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from kvrelay.serving_api import routes
from kvrelay.serving_api.openai_api import CHAT, COMPLETIONS, MESSAGES, MODELS, RESPONSES
from kvrelay_gateway.api.own_routes import PAGES, Page

Json = dict[str, Any]

_ABOUT = "vLLM's routes, which decode workers answer, and the gateway's own."
_NO_SCHEMAS = " No worker has given vLLM's schemas, so only its main routes are listed."
_ANSWERS = {"200": {"description": "Success"}}
_ANY_BODY = {"content": {"application/json": {"schema": {"type": "object"}}}}
_MAIN_ROUTES: Json = {
    "paths": {
        MODELS: {"get": {"responses": _ANSWERS}},
        **{
            path: {"post": {"requestBody": _ANY_BODY, "responses": _ANSWERS}}
            for path in (COMPLETIONS, CHAT, RESPONSES, MESSAGES, "/tokenize", "/detokenize")
        },
    }
}


def gateway_openapi(of_workers: Sequence[Json]) -> Json:
    """Describes the gateway. `of_workers` has vLLM's document for each model, if any is known."""
    paths: Json = {}
    schemas: Json = {}
    for document in of_workers or [_MAIN_ROUTES]:
        schemas |= document.get("components", {}).get("schemas", {})
        for path, operations in document["paths"].items():
            route = routes.relayed(re.sub("{.*?}", "x", path))
            if route and path not in PAGES and (method := route.method.lower()) in operations:
                paths[path] = {method: operations[method] | _labels("vLLM", route.is_open)}
    paths |= {path: {"get": _operation(page)} for path, page in PAGES.items() if page.summary}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kvrelay gateway",
            "version": metadata.version("kvrelay"),
            "description": _ABOUT if of_workers else _ABOUT + _NO_SCHEMAS,
        },
        # Relative to this document, so that it holds under any path prefix.
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(page: Page) -> Json:
    parameters = [
        {"name": name, "in": "query", "description": text, "schema": {"type": "string"}}
        for name, text in page.query.items()
    ]
    operation = {"summary": page.summary, "parameters": parameters, "responses": _ANSWERS}
    return operation | _labels("Gateway", page.is_open)


def _labels(tag: str, is_open: bool) -> Json:
    return {"tags": [tag], "security": [] if is_open else [{"key": []}]}
