"""Whether a worker may take the other role, and which workers must go on decoding if it does."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from kvrelay.errors import SetupError
from kvrelay.fleet.pairing import kind_of, mismatch
from kvrelay.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, Member, Worker

# A worker as /fleet lists it.
Listed = Mapping[str, Any]


def role_refusals(members: Sequence[Member]) -> dict[str, str | None]:
    """For each worker's id, why its settings cannot serve the other role. None: they can."""
    # Workers that are alike get the same answer, and so two of each kind are enough.
    kinds: dict[Hashable, list[Member]] = {}
    for member in members:
        kinds.setdefault(_kind(member), []).append(member)
    samples = [member for alike in kinds.values() for member in alike[:2]]
    answers = [(alike, _refusal(alike[0], samples)) for alike in kinds.values()]
    return {member.worker.id: answer for alike, answer in answers for member in alike}


def decoders_to_keep(worker: Listed, workers: Sequence[Listed]) -> list[Listed]:
    """Other decode workers that must go on decoding if this one stops.

    Between them they serve all its models, at its length. Raises SetupError if none do.
    """
    limit = worker["max_model_len"] or 0
    others = [
        other
        for other in workers
        if other["id"] != worker["id"] and other["endpoint"]
        if (other["role"], other["state"]) == ("decode", "ready")
    ]
    kept = {}
    for model in worker["models"]:
        serving = [other for other in others if model in other["models"]]
        if not serving:
            raise SetupError(f"that would leave {model} without a decode worker")
        longest = max(serving, key=lambda other: other["max_model_len"] or limit)
        if (longest["max_model_len"] or limit) < limit:
            raise SetupError(f"no other decode worker of {model} takes {limit:,} tokens")
        kept[longest["id"]] = longest
    return list(kept.values())


def role_changes(workers: Sequence[Listed], num_prefill: int) -> list[tuple[str, str]]:
    """The id and new role of each worker that must change, for so many of one model's to prefill.

    They are picked by id and not by load, so that two balancers make the same changes.
    """
    more = num_prefill - sum(worker["role"] == "prefill" for worker in workers)
    role = "prefill" if more > 0 else "decode"
    able = sorted(w["id"] for w in workers if w["role"] != role and not w["role_refusal"])
    return [(worker_id, role) for worker_id in able[: abs(more)]]


def _kind(member: Member) -> Hashable:
    w = member.worker
    flags = frozenset(w.answer_flags.items())
    return kind_of(w), member.status.role, bool(w.endpoint), flags, w.why_role_is_fixed


def _refusal(member: Member, fleet: list[Member]) -> str | None:
    """Why this worker cannot take the other role. None if it can."""
    worker = member.worker
    if not worker.endpoint:
        return "it is a connector on its own, whose role is its vLLM's kv_role"
    if worker.why_role_is_fixed:
        return worker.why_role_is_fixed
    others = [m for m in fleet if m is not member and set(m.worker.models) & set(worker.models)]
    decoders = [m.worker for m in others if m.status.role == ROLE_DECODE]
    if member.status.role == ROLE_DECODE:
        fields = [mismatch(worker, other) for other in decoders]
    else:
        flags = [_differing_flag(worker, other) for other in decoders]
        if flags and all(flags):
            return f"its --{flags[0]} differs from the decode workers', and so would its answers"
        fields = [mismatch(m.worker, worker) for m in others if m.status.role == ROLE_PREFILL]
    if fields and all(fields):
        return f"it would pair with no worker: {fields[0]} differs"
    return None


def _differing_flag(worker: Worker, other: Worker) -> str | None:
    """The first flag that would make the two workers' answers differ.

    None if there is none, or if `other` does not report its flags.
    """
    ours = dict(worker.answer_flags)
    theirs = dict(other.answer_flags)
    differing = (name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name))
    return next(differing, None) if theirs else None
