"""How a front end and its own connector use vLLM's `kv_transfer_params`.

In a request they hold one KvRequest, and in an output one Handoff. The form that proxies use is in
`handoff/standalone_mode.py`.
"""

import contextlib
import json
import secrets
from typing import Any

import msgspec

from kvrelay.v1.control_pb2 import KvRequest, PullRequest
from kvrelay.v1.fleet_pb2 import Handoff

TRANSFER = "kv_transfer_params"
# Our key in them. A connector beside ours may have others.
_KEY = "kvrelay"

TransferParams = dict[str, Any]


class _ClientsBody(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw()


_read_clients_body = msgspec.json.Decoder(_ClientsBody).decode


def without_transfer_params(body: bytes) -> bytes:
    """A client's request, less any parameters of its own.

    vLLM's renderer would take token ids from them in place of the chat, past any proxy's checks.
    """
    with contextlib.suppress(ValueError, RecursionError):
        if not _read_clients_body(body).kv_transfer_params:
            return body
    # Parse it again as vLLM does, since `json` accepts more than msgspec.
    with contextlib.suppress(ValueError, RecursionError):
        fields = json.loads(body)
        if isinstance(fields, dict) and TRANSFER in fields:
            del fields[TRANSFER]
            return json.dumps(fields).encode()
    return body


def new_handoff_id() -> str:
    return secrets.token_hex(16)


def pull_request(record: Handoff) -> PullRequest:
    return PullRequest(handoff_id=record.id, digest=record.digest, record=record)


def to_params(message: KvRequest | Handoff) -> TransferParams:
    return {_KEY: message.SerializeToString()}


def read_request(params: TransferParams | None) -> KvRequest:
    return KvRequest.FromString(params.get(_KEY, b"") if params else b"")


def read_handoff(params: TransferParams | None) -> Handoff | None:
    """The record in an output's parameters, if the request's blocks were pinned."""
    return Handoff.FromString(params[_KEY]) if params and _KEY in params else None
