"""What a request asks of the connector, which vLLM carries as its `kv_transfer_params`.

The functions here are the private form that a front end and its own connector use. The form that
proxies use is in `handoff/standalone_mode.py`.
"""

import base64
import secrets
from dataclasses import dataclass, field
from typing import Any

from kvrelay.v1.fleet_pb2 import Handoff, Origin

TRANSFER = "kv_transfer_params"

TransferParams = dict[str, Any]


@dataclass(frozen=True)
class PinRequest:
    """Asks the engine to pin the request's blocks once it has computed them."""

    handoff_id: str = field(default_factory=lambda: secrets.token_hex(16))
    origin: Origin = field(default_factory=Origin)


@dataclass(frozen=True)
class PullRequest:
    """Asks the engine to pull a handoff. With no id, any handoff of the same prompt will do."""

    handoff_id: str = ""
    # The owner's digest. With it, even a request that vLLM rejected can release its handoff.
    digest: bytes = b""
    # A copy of the registry's record, for when the registry is down. Proxies carry none.
    record: Handoff | None = None


@dataclass(frozen=True)
class Replay:
    """Asks the engine to begin each choice with the tokens that its client already has."""

    token_ids: list[list[int]]
    # False if the request's grammar is only a stand-in, without which vLLM would apply no mask.
    has_grammar: bool


def pin_params(pin: PinRequest) -> TransferParams:
    return {"pin": pin.handoff_id, "origin": [pin.origin.request_id, pin.origin.traceparent]}


def record_params(handoff: Handoff) -> TransferParams:
    """The owner's engine replies with these, and the claimant's engine is given them."""
    return {"record": base64.b64encode(handoff.SerializeToString()).decode()}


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
    if "pin" in params:
        request_id, traceparent = params["origin"]
        return PinRequest(params["pin"], Origin(request_id=request_id, traceparent=traceparent))
    if not has_record(params):
        return None
    record = read_record(params)
    return PullRequest(record.id, record.digest, record)
