"""What travels with a request as vLLM's `kv_transfer_params`."""

import base64
from dataclasses import dataclass
from typing import Any

from kvrelay.v1.fleet_pb2 import Handoff


@dataclass(frozen=True)
class Handle:
    """Names a handoff to the decode side."""

    handoff_id: str
    # A copy of the record, for when the registry is down.
    carried: Handoff | None = None


def prefill_params(ticket: str) -> dict[str, Any]:
    """Asks for a request's blocks to be pinned. The front end can release them by `ticket`."""
    return {"do_remote_decode": True, "ticket": ticket}


def read_ticket(params: Any) -> str | None:
    if isinstance(params, dict) and params.get("do_remote_decode"):
        return str(params.get("ticket", ""))
    return None


def decode_params(handoff: Handoff) -> dict[str, Any]:
    record = base64.b64encode(handoff.SerializeToString()).decode()
    return {"do_remote_prefill": True, "handoff_id": handoff.id, "record": record}


def read_handle(params: Any) -> Handle | None:
    if not isinstance(params, dict) or not params.get("do_remote_prefill"):
        return None
    return Handle(params["handoff_id"], Handoff.FromString(base64.b64decode(params["record"])))
