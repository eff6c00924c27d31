"""Reads what routing needs from a request's JSON body, in linear time and without building it."""

from http import HTTPStatus
from json import detect_encoding
from typing import Annotated

import msgspec
import numpy as np

from kvrelay.serving_api.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_LOOSE_BODY_BYTES
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.prefix import Prefix
from kvrelay_gateway.routing.prompt_text import PromptText

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")] = 1
_DEPTH_STEPS[list(b"]}")] = -1
_BATCH_BYTES = 1 << 18
_MAX_NAME_BYTES = 1 << 14
# Reading more messages than this, one by one, would hold up every stream.
_MAX_OBJECTS_READ = 20_000
# Every worker lists these in the registry.
_MAX_ADAPTER_NAME = 256
_MAX_ADAPTER_PATH = 1024
_ABSENT = msgspec.Raw()


class _Fields(msgspec.Struct):
    """The fields that routing reads. msgspec returns a Raw field's bytes without parsing them."""

    model: msgspec.Raw = _ABSENT
    cache_salt: msgspec.Raw = _ABSENT
    # What makes up the prompt on any route, roughly in the order of a chat template.
    instructions: msgspec.Raw = _ABSENT
    system: msgspec.Raw = _ABSENT
    tools: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT


class _Previous(msgspec.Struct):
    previous_response_id: str | None = None


class _Adapter(msgspec.Struct):
    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=_MAX_ADAPTER_NAME)]
    lora_path: Annotated[str, msgspec.Meta(max_length=_MAX_ADAPTER_PATH)] = ""


_read_adapter = msgspec.json.Decoder(_Adapter).decode
_read_previous = msgspec.json.Decoder(_Previous).decode
_read_fields = msgspec.json.Decoder(_Fields).decode
_read_name = msgspec.json.Decoder(str | None).decode


def read_model_and_prefix(body: bytes) -> tuple[str | None, Prefix]:
    """Reads the model that a body names, and hashes its prompt. Raises ApiError.

    The model is "" if the body names none, and None if it cannot be read.
    """
    num_braces = body.count(b"{")
    if num_braces + body.count(b"[") > MAX_JSON_DEPTH:  # With fewer, it is within both limits.
        _check_structure(body)
    try:
        name, cache_salt, *fields = msgspec.structs.astuple(_read_fields(body))
        model = _read_name(memoryview(name)[:_MAX_NAME_BYTES] or b"null") or ""
    except ValueError as error:
        if len(body) > MAX_LOOSE_BODY_BYTES:
            message = f"The request's body is not a JSON object with a model's name: {error}."
            raise ApiError(HTTPStatus.BAD_REQUEST, message) from None
        # vLLM has the last word, as it also takes NaN, lone surrogates and UTF-16.
        return None, Prefix(size_bytes=len(body))
    namespace = model, bytes(memoryview(cache_salt)[:_MAX_NAME_BYTES])
    text = PromptText(fields, is_read_closely=num_braces <= _MAX_OBJECTS_READ)
    return model, Prefix.of(text.parts, namespace, text.opening, sum(map(len, fields)))


def read_previous_id(body: bytes) -> str:
    """The response that a request to /v1/responses goes on from. Empty: none, or unreadable."""
    try:
        return _read_previous(body).previous_response_id or ""
    except ValueError:
        return ""


def read_adapter_name(body: bytes) -> str:
    """The adapter that a request loads or unloads. Raises ApiError."""
    try:
        return _read_adapter(body).lora_name
    except ValueError as error:
        raise ApiError(HTTPStatus.BAD_REQUEST, f"The request names no adapter: {error}.") from None


def _check_structure(body: bytes) -> None:
    """Refuses JSON that would overflow the stack or the memory of the worker that parses it."""
    if len(body) <= MAX_LOOSE_BODY_BYTES and (encoding := detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    depth = 0
    containers = 0
    in_string = False
    escape = b""
    for start in range(0, len(body), _BATCH_BYTES):
        text = (escape + body[start : start + _BATCH_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        marks = np.frombuffer(text.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        if not marks.size:
            continue
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        steps = np.where(quoted, 0, _DEPTH_STEPS[marks])
        depths = depth + np.cumsum(steps)
        containers += int(np.count_nonzero(steps > 0))
        if depths.max() > MAX_JSON_DEPTH:
            message = f"The request's JSON is nested over the limit of {MAX_JSON_DEPTH} levels."
            raise ApiError(HTTPStatus.BAD_REQUEST, message)
        if containers > MAX_JSON_CONTAINERS:
            message = f"The request's JSON has over {MAX_JSON_CONTAINERS:,} arrays and objects."
            raise ApiError(HTTPStatus.BAD_REQUEST, message)
        depth = int(depths[-1])
        in_string = bool(quoted[-1])
