"""Reads what routing needs from a request's JSON body, in time linear in its size."""

import json
from http import HTTPStatus

import msgspec
import numpy as np

from kvrelay.limits import MAX_JSON_DEPTH
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.prefix import Prefix

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
_BATCH_BYTES = 1 << 20
_ABSENT = msgspec.Raw()


class _Fields(msgspec.Struct):
    """The fields that routing reads. msgspec returns a Raw field's bytes without parsing them."""

    model: str | None = None
    cache_salt: msgspec.Raw = _ABSENT
    # What makes up the prompt on any route, roughly in the order of a chat template.
    instructions: msgspec.Raw = _ABSENT
    system: msgspec.Raw = _ABSENT
    tools: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT


_read_fields = msgspec.json.Decoder(_Fields).decode


def read_model_and_prefix(body: bytes) -> tuple[str | None, Prefix]:
    """The model is "" if the body names none, and None if it is malformed. Raises ApiError."""
    if _is_too_deep(body):
        message = f"The request's JSON is nested over the limit of {MAX_JSON_DEPTH} levels."
        raise ApiError(HTTPStatus.BAD_REQUEST, message)
    try:
        fields = _read_fields(body)
    except ValueError:
        return _model_of_loose_json(body), Prefix()
    model, cache_salt, *parts = msgspec.structs.astuple(fields)
    return model or "", Prefix.of(b"".join(parts), (model or "", bytes(cache_salt)))


def _model_of_loose_json(body: bytes) -> str | None:
    """vLLM also takes what Python's parser does, such as NaN, lone surrogates and UTF-16."""
    try:
        model = json.loads(body).get("model") or ""
    except (ValueError, AttributeError):
        return None
    return model if isinstance(model, str) else None


def _is_too_deep(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return False
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, "replace").encode()
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    depth, in_string = 0, False
    for start in range(0, len(marks), _BATCH_BYTES):
        batch = marks[start : start + _BATCH_BYTES]
        quoted = np.logical_xor.accumulate(batch == ord('"')) ^ in_string
        depths = depth + np.cumsum(np.where(quoted, 0, _DEPTH_STEPS[batch]))
        if depths.max() > MAX_JSON_DEPTH:
            return True
        depth, in_string = int(depths[-1]), bool(quoted[-1])
    return False
