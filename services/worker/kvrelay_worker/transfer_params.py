"""What travels with a request as vLLM's `kv_transfer_params`."""

import base64
import re
from dataclasses import dataclass
from typing import Any

from kvrelay.addresses import Address
from kvrelay.v1.fleet_pb2 import Handoff, Origin


@dataclass(frozen=True)
class Handle:
    """Names a handoff to the decode side. With no id, it stands for any of the same prompt."""

    handoff_id: str = ""
    # The producer's digest. It lets a request that never reached the engine release its handoff.
    digest: bytes = b""
    # A copy of the record, for when the registry is down.
    carried: Handoff | None = None


def prefill_params(ticket: str, request_id: str, traceparent: str) -> dict[str, Any]:
    """Asks for a request's blocks to be pinned. The front end can release them by `ticket`."""
    return {"do_remote_decode": True, "ticket": ticket, "origin": [request_id, traceparent]}


def read_origin(params: Any) -> Origin:
    """Only from `prefill_params`."""
    request_id, traceparent = params["origin"]
    return Origin(request_id=request_id, traceparent=traceparent)


def read_ticket(params: Any) -> str | None:
    if isinstance(params, dict) and params.get("do_remote_decode"):
        return str(params.get("ticket", ""))
    return None


def front_params(handoff: Handoff) -> dict[str, Any]:
    """Between a connector and its own front end, which lets no client's parameters through."""
    return {"record": base64.b64encode(handoff.SerializeToString()).decode()}


def read_front_handle(params: Any) -> Handle | None:
    if not params:
        return None
    handoff = Handoff.FromString(base64.b64decode(params["record"]))
    return Handle(handoff.id, handoff.digest, handoff)


def proxy_params(handoff: Handoff) -> dict[str, Any]:
    """The reply that proxies expect. Its `remote_` fields are for them, and are never read back."""
    owner = Address.parse(handoff.owner_endpoint)
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": handoff.owner.id,
        "remote_block_ids": [list(table.block_ids) for table in handoff.block_tables],
        "remote_host": owner.host,
        "remote_port": owner.port,
        "handoff_id": handoff.id,
        "digest": handoff.digest.hex(),
    }


def read_proxy_handle(params: Any) -> Handle:
    """A client may have written these, so they can name a record but never an address."""
    fields = params if isinstance(params, dict) else {}
    handoff_id, digest = fields.get("handoff_id"), fields.get("digest")
    if not (_is_hex(handoff_id, 32) and _is_hex(digest, 64)):
        return Handle()
    return Handle(str(handoff_id), bytes.fromhex(str(digest)))


def _is_hex(value: object, length: int) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(f"[0-9a-f]{{{length}}}", value))
