"""What a request asks of the connector, which vLLM carries as its `kv_transfer_params`.

The functions here are the private form that a front end and its own connector use. The form that
proxies use is in `handoff/standalone_mode.py`.
"""

import base64
import contextlib
import json
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvrelay.v1.fleet_pb2 import Handoff, Origin

TRANSFER = "kv_transfer_params"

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
    # As vLLM reads it, which takes more than strict JSON.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict) and TRANSFER in fields:
            del fields[TRANSFER]
            return json.dumps(fields).encode()
    return body


def new_handoff_id() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class PullRequest:
    """Asks the engine to pull a handoff. With no id, any handoff of the same prompt will do."""

    handoff_id: str = ""
    # The owner's digest. With it, even a request that vLLM rejected can release its handoff.
    digest: bytes = b""
    # The owner's own copy of the record, which saves asking the registry. Proxies carry none.
    record: Handoff | None = None
    # Once the request ends, its blocks from this token on are the first to be evicted.
    spare_from: int | None = None
    # The token that the owner samples is added to the prompt, once the pull is whole.
    takes_token: bool = False

    @property
    def is_ahead(self) -> bool:
        """Whether the owner was still computing when it made the record."""
        return self.record is not None and not self.record.block_tables

    @property
    def is_loan(self) -> bool:
        return self.record is not None and self.record.is_loan


@dataclass(frozen=True)
class PinRequest:
    """Asks the engine to pin the request's blocks once it has computed them."""

    handoff_id: str = field(default_factory=new_handoff_id)
    origin: Origin = field(default_factory=Origin)
    # Once they are pulled, the blocks from this token on are the first to be evicted.
    spare_from: int | None = None
    # Asks for a loan: nothing is computed, and the cached prefix is pinned if it is this long.
    min_cached_tokens: int = 0
    # Another worker's loan, to pull before computing the rest.
    borrows: PullRequest | None = None
    # If the prompt takes several steps, its record is announced at the first.
    is_pulled_ahead: bool = False


@dataclass(frozen=True)
class Replay:
    """Asks the engine to begin each choice with the tokens that its client already has."""

    token_ids: list[list[int]]
    # False if the request's grammar is only a stand-in, without which vLLM would apply no mask.
    has_grammar: bool


def pin_params(pin: PinRequest) -> TransferParams:
    """With `record_params` beside them, the engine borrows that handoff first."""
    origin = [pin.origin.request_id, pin.origin.traceparent]
    terms = pin.spare_from, pin.min_cached_tokens, pin.is_pulled_ahead
    return {"pin": [pin.handoff_id, origin, *terms]}


def stop_params(handoff_id: str, origin: Origin) -> TransferParams:
    """Names the pin that a request gets if its front end stops it, to move it elsewhere."""
    return {"stop": pin_params(PinRequest(handoff_id, origin))}


def record_params(
    handoff: Handoff, spare_from: int | None = None, takes_token: bool = False
) -> TransferParams:
    """The owner's engine replies with these, and the claimant's engine is given them."""
    record = base64.b64encode(handoff.SerializeToString()).decode()
    return {"record": record, "terms": [spare_from, takes_token]}


def replay_params(replay: Replay) -> TransferParams:
    return {"replay": [replay.token_ids, replay.has_grammar]}


def read_replay(params: TransferParams | None) -> Replay | None:
    return Replay(*params["replay"]) if params and "replay" in params else None


def has_record(params: TransferParams | None) -> bool:
    """A connector beside ours may have replied too."""
    return "record" in (params or {})


def read_record(params: TransferParams) -> Handoff:
    return Handoff.FromString(base64.b64decode(params["record"]))


def read_params(params: TransferParams) -> PinRequest | PullRequest | None:
    record = read_record(params) if has_record(params) else None
    pull = record and PullRequest(record.id, record.digest, record, *params["terms"])
    return _read_pin(params, pull) if "pin" in params else pull


def read_stop(params: TransferParams | None) -> PinRequest | None:
    return _read_pin(params["stop"], None) if params and "stop" in params else None


def _read_pin(params: TransferParams, borrows: PullRequest | None) -> PinRequest:
    handoff_id, (request_id, traceparent), spare_from, min_cached_tokens, is_ahead = params["pin"]
    origin = Origin(request_id=request_id, traceparent=traceparent)
    return PinRequest(handoff_id, origin, spare_from, min_cached_tokens, borrows, is_ahead)
