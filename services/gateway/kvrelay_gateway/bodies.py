"""The little that the gateway reads of a request's body. Pure, and linear in its size."""

import json
from http import HTTPStatus

import msgspec
import numpy as np

from kvrelay.limits import MAX_JSON_DEPTH
from kvrelay_gateway.errors import ApiError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.zeros(256, np.int8)
_DEPTH_STEPS[list(b"[{")], _DEPTH_STEPS[list(b"]}")] = 1, -1
_BATCH_BYTES = 1 << 20


class _Named(msgspec.Struct):
    model: str | None = None


_read_name = msgspec.json.Decoder(_Named).decode


def model_of(body: bytes) -> str | None:
    """Skips over the rest of the body, which only the worker parses. Raises ApiError."""
    if _is_too_deep(body):
        message = f"The request's JSON is nested over the limit of {MAX_JSON_DEPTH} levels."
        raise ApiError(HTTPStatus.BAD_REQUEST, message)
    try:
        return _read_name(body).model or ""
    except ValueError:
        return _model_of_loose_json(body)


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
