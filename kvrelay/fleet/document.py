"""The fleet as the JSON document that /fleet and `kvrelay status` show."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from kvrelay.fleet import roles
from kvrelay.fleet.pairing import kind_of, mismatch, model_version, value_of
from kvrelay.fleet.role_change import role_refusals
from kvrelay.scheduling.pace import tokens_per_s
from kvrelay.v1 import fleet_pb2 as pb
from kvrelay.v1.registry_pb2 import ListHandoffsResponse

# A worker that is still loading is listed under its id and this.
STARTING_SUFFIX = ":starting"


def fleet_document(
    members: Iterable[pb.Member], listing: ListHandoffsResponse | None
) -> dict[str, Any]:
    """Describes the workers and the live handoffs. `listing` is None if the registry is down."""
    listed = listing or ListHandoffsResponse()
    everyone = sorted(members, key=_by_id)
    members = [m for m in everyone if m.status.state != pb.WORKER_STATE_STARTING]
    starting = [m for m in everyone if m.status.state == pb.WORKER_STATE_STARTING]
    refusals = role_refusals(members)
    return {
        "workers": [worker_document(m) | {"role_refusal": refusals[m.worker.id]} for m in members],
        "starting_workers": [_starting(member) for member in starting],
        "unpaired": _unpaired(members),
        "handoffs": [_handoff(handoff) for handoff in listed.handoffs],
        "total_handoffs": max(listed.total, len(listed.handoffs)),
        "registry_reachable": listing is not None,
    }


def _starting(member: pb.Member) -> dict[str, Any]:
    return worker_document(member) | {"id": member.worker.id.removesuffix(STARTING_SUFFIX)}


def _unpaired(members: list[pb.Member]) -> list[dict[str, Any]]:
    """Workers that serve one model name and cannot pair, in groups so that the list stays short."""
    prefill_groups = _alike(m.worker for m in members if roles.prefills(m.status.role))
    decode_groups = _alike(m.worker for m in members if roles.decodes(m.status.role))
    return [
        {
            "prefill": [w.id for w in prefills],
            "decode": [w.id for w in decodes],
            "field": field,
            "prefill_value": value_of(prefills[0], field),
            "decode_value": value_of(decodes[0], field),
        }
        for prefills in prefill_groups
        for decodes in decode_groups
        if set(prefills[0].models) & set(decodes[0].models)
        and (field := mismatch(prefills[0], decodes[0]))
    ]


def _alike(workers: Iterable[pb.Worker]) -> list[list[pb.Worker]]:
    groups = defaultdict(list)
    for w in workers:
        groups[kind_of(w)].append(w)
    return list(groups.values())


def _by_id(member: pb.Member) -> str:
    return member.worker.id


def _short_name(enum: Any, value: int) -> str:
    """An enum value's last word in lower case, such as "ready" for WORKER_STATE_READY."""
    known = enum.DESCRIPTOR.values_by_number.get(value)
    return known.name.rpartition("_")[2].lower() if known else "unknown"


def worker_document(member: pb.Member) -> dict[str, Any]:
    worker = member.worker
    status = member.status
    return {
        "id": worker.id,
        "role": roles.role_name(member.status.role),
        "state": _short_name(pb.WorkerState, status.state),
        "incarnation": worker.incarnation,
        "protocol_version": worker.protocol_version,
        "models": list(worker.models),
        "model_version": model_version(worker) or None,
        "hostname": worker.hostname,
        "pid": worker.pid,
        "endpoint": worker.endpoint,
        "metrics_endpoint": worker.metrics_endpoint or None,
        "data_endpoints": list(dict.fromkeys(e.address for e in worker.data_endpoints)),
        "transports": list(worker.transports),
        "block_size": worker.layout.block_size,
        "max_model_len": worker.max_model_len or None,
        "tier_tokens": worker.tier_tokens,
        "tensor_parallel_size": worker.layout.tensor_parallel_size,
        "max_sequences": worker.max_sequences or None,
        "running_requests": status.running_requests,
        "stranded_requests": status.stranded_requests,
        "waiting_sequences": status.waiting_sequences,
        "queued_tokens": status.queued_tokens,
        "saturated": status.saturated,
        "needs_prefill_worker": worker.needs_prefill_worker,
        "ttft_slo_ms": round(status.pace.ttft_goal_s * 1000, 1) or None,
        "itl_slo_ms": round(status.pace.itl_goal_s * 1000, 1) or None,
        "prompt_tokens_per_s": round(tokens_per_s(status)) or None,
        "total_blocks": status.total_blocks,
        "free_blocks": status.free_blocks,
        "pinned_blocks": status.pinned_blocks,
        "quarantined_blocks": status.quarantined_blocks,
        "is_starved": status.is_starved,
        "starvations": status.starvations,
        "avoided_peers": dict(sorted(status.avoided_peers.items())),
        "pulls": status.pulls,
        "pulled_blocks": status.pulled_blocks,
        "pulled_bytes": status.pulled_bytes,
        "pulled_ahead_blocks": status.pulled_ahead_blocks,
        "borrowed_blocks": status.borrowed_blocks,
        "failed_loans": dict(sorted(status.failed_loans.items())),
        "fallbacks": dict(sorted(status.fallbacks.items())),
        "local_prefills": dict(sorted(status.local_prefills.items())),
        "migrations": dict(sorted(status.migrations.items())),
        "work": _work(status.work) if status.HasField("work") else None,
        "speed": _speed(member) if status.HasField("pace") else None,
        "last_pull": _pull(status.last_pull) if status.HasField("last_pull") else None,
    }


def _work(work: pb.EngineWork) -> dict[str, float]:
    return {field.name: getattr(work, field.name) for field in work.DESCRIPTOR.fields}


def _speed(member: pb.Member) -> dict[str, Any]:
    """What else `kvrelay.replay.speeds` needs to model the worker."""
    pace = member.status.pace
    has_minimum = member.worker.HasField("min_remote_tokens")
    return {
        "step_time": list(pace.step_time),
        "deviation": pace.deviation,
        "pull_token_s": member.status.pull_token_s,
        "max_step_tokens": pace.max_step_tokens,
        "is_timed": pace.is_timed,
        "given_goals": list(pace.given_goals),
        "min_remote_tokens": member.worker.min_remote_tokens if has_minimum else None,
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
        "is_loan": handoff.is_loan,
        "tokens": handoff.num_tokens,
        "blocks": handoff.num_blocks,
        "first_block_ids": list(handoff.first_block_ids),
        "request_id": handoff.request_id or None,
        "pinned_at_unix_ms": handoff.pinned_at_unix_ms,
        "deadline_unix_ms": handoff.deadline_unix_ms,
    }
