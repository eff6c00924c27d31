"""The OpenAI-style HTTP routes, headers and error bodies that gateways and workers share."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from http import HTTPStatus

import msgspec

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
MODELS = "/v1/models"
LOAD_ADAPTER = "/v1/load_lora_adapter"
UNLOAD_ADAPTER = "/v1/unload_lora_adapter"
OPENAPI = "/openapi.json"

# With the value "always", the request is handed off however short or cached its prompt is.
HANDOFF_HEADER = b"x-kvrelay-handoff"

REQUEST_ID_HEADER = b"x-kvrelay-request-id"
# The client's own id for a request.
CLIENT_ID_HEADER = b"x-request-id"

# For a guess at a text's length where no tokenizer is at hand.
BYTES_PER_TOKEN = 4

Headers = list[tuple[bytes, bytes]]

DONE = b"data: [DONE]\n\n"


def flattened(headers: Iterable[tuple[bytes, bytes]]) -> list[bytes]:
    """Headers as a message holds them: names and values in turn."""
    return list(itertools.chain(*headers))


def paired(flat: Sequence[bytes]) -> Headers:
    """Undoes `flattened`."""
    return list(zip(flat[::2], flat[1::2], strict=False))


def is_event_stream(headers: Headers) -> bool:
    return dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")


def error_body(status: HTTPStatus, message: str, param: str | None = None) -> bytes:
    """The JSON body of an error response, in the shape that vLLM uses."""
    kind = status.phrase.replace(" ", "").removesuffix("Error") + "Error"
    error = {"message": message, "type": kind, "param": param, "code": status.value}
    return msgspec.json.encode({"error": error})


def last_events(path: str, error: bytes) -> bytes:
    """The server-sent events that end a failed stream. `error` comes from `error_body`."""
    if path in (RESPONSES, MESSAGES):
        return b'event: error\ndata: {"type":"error",%s\n\n' % error[1:]
    return b"data: %s\n\n%s" % (error, DONE)


class _Urgency(msgspec.Struct):
    priority: int = 0


def priority_of(headers: Headers, body: bytes) -> int | None:
    """A request's priority, as vLLM will read it. None if the body cannot be read."""
    with contextlib.suppress(KeyError, ValueError):
        return int(dict(headers)[b"x-vllm-priority"])
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=_Urgency).priority
    return None
