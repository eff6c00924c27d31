"""One real handoff between two chosen workers, made as a gateway would make it."""

import asyncio
import json
import secrets
from collections.abc import Iterable
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.fleet.reasons import Fallback
from kvrelay.net import rpc
from kvrelay.net.network import Network
from kvrelay.net.pipe import NoPipe, dial
from kvrelay.serving_api import openai_api
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub

_TOKENS = 128
_TIMEOUT_S = 120.0
_LAST_EVENTS = "end", "gave_up", "overloaded"
_REMEDIES: dict[str, str] = {
    Fallback.PREFILL_UNREACHABLE: (
        "decode cannot reach {endpoint}; check prefill's --advertise-host, its cluster token,"
        " and that no firewall closes its --grpc-port or --request-port"
    ),
    Fallback.PREFILL_FAILED: "give both the same cluster token, and see prefill's log",
    Fallback.PREFILL_REFUSED: "give both the same --max-model-len",
    Fallback.PREFILL_OVERLOADED: "add prefill workers, or try again later",
    Fallback.PULL_FAILED: (
        "decode cannot read from {data}; open prefill's --data-port and --owner-port,"
        " or try --transport tcp"
    ),
    Fallback.CHECKSUM_MISMATCH: "bytes change on the way; try another --transport",
}


def trial_pull(
    prefill: dict[str, Any], decode: dict[str, Any], network: Network, api_key: str | None
) -> str:
    """Hands a prompt off between two workers of the /fleet document, and describes how it went.

    Raises SetupError, with a remedy, if it fails.
    """
    # A new salt makes every block move.
    body = {
        "prompt": list(range(100, 100 + _TOKENS)),
        "max_tokens": 2,
        "cache_salt": secrets.token_hex(8),
    }
    headers = {b"content-type": b"application/json", openai_api.HANDOFF_HEADER: b"always"}
    if api_key:  # For a vLLM that has a key of its own.
        headers[b"authorization"] = f"Bearer {api_key.split(',')[0]}".encode()
    start = pb.Start(
        method="POST",
        path=openai_api.COMPLETIONS,
        headers=openai_api.flattened(headers.items()),
        body=json.dumps(body).encode(),
        prefill_peers=[
            pb.PrefillPeer(**{k: prefill[k] for k in ("id", "incarnation", "endpoint")})
        ],
        window_bytes=1 << 20,
    )
    events = relay_once(decode["endpoint"], start, network)
    stages = {stage.name: stage for stage in events[-1].end.stages}
    if failed := next((stage for stage in stages.values() if stage.failed), None):
        remedy = _REMEDIES.get(failed.detail, "see both workers' logs")
        places = {"endpoint": prefill["endpoint"], "data": ", ".join(prefill["data_endpoints"])}
        raise SetupError(f"{failed.detail}: {remedy.format(**places)}")
    if "pull" not in stages:
        answer = b"".join(event.body.data for event in events).decode(errors="replace")[:200]
        raise SetupError(f"decode did not serve the trial ({answer or 'it is full'}); see its log")
    pull = stages["pull"]
    return (
        f"{_TOKENS} tokens prefilled in {stages['prefill'].duration_ms:,.0f} ms,"
        f" and pulled in {pull.duration_ms:,.1f} ms over {pull.detail}"
    )


def relay_once(endpoint: str, start: pb.Start, network: Network) -> list[pb.Event]:
    """Sends one request to a decode worker on a new relay stream, and returns its events."""
    return asyncio.run(_relay_once(endpoint, start, network))


async def _relay_once(endpoint: str, start: pb.Start, network: Network) -> list[pb.Event]:
    events: list[pb.Event] = []
    async with rpc.channel(endpoint, network) as channel:
        call = WorkerServiceStub(channel).Relay(pb.RelayRequest(), timeout=_TIMEOUT_S)
        try:
            async with dial(call, endpoint, network, pb.Events) as pipe:

                def take(message: pb.Events) -> None:
                    events.extend(message.events)
                    if _has_ended(message.events):
                        pipe.close()

                pipe.write(pb.Commands(commands=[pb.Command(exchange_id=1, start=start)]))
                await pipe.read(take)
            if _has_ended(events):
                return events
            cause = f"it is stopping, or its engine gave no answer in {_TIMEOUT_S:g} s"
        except NoPipe as error:
            cause = str(error)
    raise SetupError(
        f"cannot use decode at {endpoint} ({cause}); run this where a gateway could, with the"
        " fleet's KVRELAY_CLUSTER_TOKEN, and check decode's --advertise-host"
    )


def _has_ended(events: Iterable[pb.Event]) -> bool:
    return any(event.WhichOneof("kind") in _LAST_EVENTS for event in events)
