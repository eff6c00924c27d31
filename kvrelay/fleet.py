"""The fleet as the JSON document that /fleet and `kvrelay status` show."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from kvrelay.pairing import mismatch
from kvrelay.v1 import fleet_pb2 as pb


def fleet_document(
    members: Iterable[pb.Member], handoffs: Iterable[pb.HandoffSummary] | None
) -> dict[str, Any]:
    """`handoffs` is None if the registry is down."""
    members = sorted(members, key=_by_id)
    return {
        "workers": [_worker(m.worker, m.status) for m in members],
        "unpaired": _unpaired([member.worker for member in members]),
        "handoffs": [_handoff(handoff) for handoff in handoffs or ()],
        "registry_reachable": handoffs is not None,
    }


def role_name(role: pb.Role.ValueType) -> str:
    return _short_name(pb.Role, role)


def _unpaired(workers: list[pb.Worker]) -> list[dict[str, Any]]:
    """Workers that serve one model name and cannot pair, in groups so that the list stays short."""
    groups: dict[int, dict[bytes, list[pb.Worker]]] = defaultdict(lambda: defaultdict(list))
    for w in workers:
        kind = pb.Worker(
            models=w.models, identity=w.identity, layout=w.layout, transports=w.transports
        )
        groups[w.role][kind.SerializeToString()].append(w)
    return [
        {"prefill": [w.id for w in prefills], "decode": [w.id for w in decodes], "field": field}
        for prefills in groups[pb.ROLE_PREFILL].values()
        for decodes in groups[pb.ROLE_DECODE].values()
        if set(prefills[0].models) & set(decodes[0].models)
        and (field := mismatch(prefills[0], decodes[0]))
    ]


def _by_id(member: pb.Member) -> str:
    return member.worker.id


def _short_name(enum: Any, value: int) -> str:
    known = enum.DESCRIPTOR.values_by_number.get(value)
    return known.name.rpartition("_")[2].lower() if known else "unknown"


def _worker(worker: pb.Worker, status: pb.WorkerStatus) -> dict[str, Any]:
    return {
        "id": worker.id,
        "role": role_name(worker.role),
        "state": _short_name(pb.WorkerState, status.state),
        "incarnation": worker.incarnation,
        "models": list(worker.models),
        "hostname": worker.hostname,
        "pid": worker.pid,
        "endpoint": worker.endpoint,
        "metrics_endpoint": worker.metrics_endpoint or None,
        "data_endpoints": list(dict.fromkeys(e.address for e in worker.data_endpoints)),
        "transports": list(worker.transports),
        "block_size": worker.layout.block_size,
        "tensor_parallel_size": worker.layout.tensor_parallel_size,
        "running_requests": status.running_requests,
        "queued_tokens": status.queued_tokens,
        "saturated": status.saturated,
        "total_blocks": status.total_blocks,
        "free_blocks": status.free_blocks,
        "pinned_blocks": status.pinned_blocks,
        "pulls": status.pulls,
        "pulled_blocks": status.pulled_blocks,
        "pulled_bytes": status.pulled_bytes,
        "fallbacks": dict(sorted(status.fallbacks.items())),
        "local_prefills": dict(sorted(status.local_prefills.items())),
        "migrations": dict(sorted(status.migrations.items())),
        "last_pull": _pull(status.last_pull) if status.HasField("last_pull") else None,
    }


def _pull(pull: pb.PullSummary) -> dict[str, Any]:
    return {
        "prefill_worker": pull.prefill_worker_id,
        "transport": pull.transport,
        "blocks": pull.blocks,
        "bytes": pull.size_bytes,
        "duration_ms": round(pull.duration_ms, 3),
    }


def _handoff(handoff: pb.HandoffSummary) -> dict[str, Any]:
    return {
        "id": handoff.id,
        "state": _short_name(pb.HandoffState, handoff.state),
        "owner": handoff.owner_id,
        "claimant": handoff.claimant_id or None,
        "tokens": handoff.num_tokens,
        "blocks": handoff.num_blocks,
        "first_block_ids": list(handoff.first_block_ids),
        "request_id": handoff.request_id or None,
        "pinned_at_unix_ms": handoff.pinned_at_unix_ms,
        "deadline_unix_ms": handoff.deadline_unix_ms,
    }
