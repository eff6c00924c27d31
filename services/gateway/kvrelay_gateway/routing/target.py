"""What a request says about the workers that can serve it."""

import itertools
import time
from urllib.parse import parse_qsl

import msgspec

from kvrelay.serving_api import routes
from kvrelay.serving_api.openai_api import LOAD_ADAPTER, RESPONSES, UNLOAD_ADAPTER, Headers
from kvrelay_gateway.routing.body import read_adapter_name, read_model_and_prefix, read_previous_id
from kvrelay_gateway.routing.prefix import NO_PREFIX, Prefix


class Request(msgspec.Struct, frozen=True):
    """An HTTP request as a decode worker's vLLM gets it."""

    method: str
    path: str
    headers: Headers
    body: bytes = b""
    query: bytes = b""
    # For the workers' logs and spans. Both are empty if the gateway asks for itself.
    id: str = ""
    traceparent: str = ""
    # Its deadline counts from this, on whichever worker it ends up.
    arrived_s: float = msgspec.field(default_factory=time.monotonic)


class Target(msgspec.Struct, frozen=True):
    """What routing needs to know of a request."""

    # "" if the request names none, and None if the gateway cannot tell or any model will do.
    model: str | None
    prefix: Prefix = NO_PREFIX
    # Whether it has a prompt for a prefill worker.
    generates: bool = False
    # The stored response that it needs, which only one worker has. Empty: none.
    stored_id: str = ""
    # The LoRA adapter that it loads or unloads. Empty: none.
    adapter: str = ""


def size_of_headers(headers: Headers) -> int:
    return sum(map(len, itertools.chain(*headers)))


def read_target(request: Request) -> Target:
    """Reads a request's model, prefix and any stored response that it names. Raises ApiError."""
    route = routes.relayed(request.path)
    assert route
    if request.method == "GET" and route == routes.TOKENIZER_INFO:
        return Target(dict(parse_qsl(request.query.decode("latin-1"))).get("model", ""))
    if request.method != "POST" or routes.stored_id(request.path):
        return Target(None, stored_id=routes.stored_id(request.path))
    if route.is_form:
        return Target(None, generates=True)
    model, prefix = read_model_and_prefix(request.body)
    if request.path in (LOAD_ADAPTER, UNLOAD_ADAPTER):
        name = read_adapter_name(request.body)
        return Target(model if request.path == LOAD_ADAPTER else name, adapter=name)
    previous_id = read_previous_id(request.body) if request.path == RESPONSES else ""
    return Target(model, prefix, route.generates, previous_id)
