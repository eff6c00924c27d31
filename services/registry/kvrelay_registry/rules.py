"""How each call changes a record. Pure functions: the record before, to the record after.

None is an absent record. A call that the record does not allow raises a Refusal.
"""

import hmac
from typing import Any

from kvrelay.fleet.protocol import why_foreign
from kvrelay.serving_api.limits import MAX_BLOCKS
from kvrelay.v1 import fleet_pb2, registry_pb2
from kvrelay.v1.fleet_pb2 import Member
from kvrelay.v1.registry_pb2 import HandoffIndex, HandoffRecord, MemberRecord

_MAX_ID_LENGTH = 256
_LISTED_BLOCKS = 32
_MAX_HANDOFFS_PER_DIGEST = 32


class Refusal(Exception):
    """A call that is not allowed. The service gives each subclass its own gRPC status."""


class Invalid(Refusal):
    """A field of the request is missing or over its limit."""


class NotFound(Refusal):
    """The record was never written, or it has expired or been deleted."""


class Taken(Refusal):
    """Another worker holds the claim."""


class Foreign(Refusal):
    """The caller speaks another version of the protocol."""


class Superseded(Refusal):
    """An incarnation that is later holds the worker id."""


class Duplicate(Refusal):
    """A different handoff is already published under this id."""


class Denied(Refusal):
    """The caller's digest or secret is not the handoff's."""


def _require(**fields: object) -> None:
    for name, value in fields.items():
        if not value:
            raise Invalid(f"{name} is required")
        if isinstance(value, str | bytes) and len(value) > _MAX_ID_LENGTH:
            raise Invalid(f"{name} is longer than {_MAX_ID_LENGTH}")


def check_protocol(caller: str, version: int) -> None:
    if why := why_foreign(caller, version):
        raise Foreign(why)


def join(
    holder: MemberRecord | None, request: registry_pb2.JoinRequest, now_ms: int
) -> MemberRecord:
    """Gives a worker the lease on its id. `holder` is the record that has the id now.

    An incarnation's first join always wins. A repeated join loses to an incarnation that joined
    later.
    """
    worker = request.worker
    _require(id=worker.id, incarnation=worker.incarnation)
    check_protocol(worker.id, worker.protocol_version)
    _require(role=request.status.role)
    joined_ms = _first_joined_ms(request, now_ms)
    if holder and request.age_ms and holder.worker.incarnation != worker.incarnation:
        _refuse_if_earlier(joined_ms, holder)
    return MemberRecord(worker=worker, status=request.status, first_joined_unix_ms=joined_ms)


def heartbeat(
    holder: MemberRecord | None, request: registry_pb2.HeartbeatRequest, now_ms: int
) -> MemberRecord:
    """Updates a worker's status. Raises NotFound if it must join again."""
    _require(worker_id=request.worker_id, incarnation=request.incarnation)
    if holder is None:
        raise NotFound(f"worker {request.worker_id} has no lease")
    if holder.worker.incarnation != request.incarnation:
        _refuse_if_earlier(_first_joined_ms(request, now_ms), holder)
        # The earlier one was only quicker to join again after the record was lost.
        raise NotFound(f"an earlier worker holds the lease of {request.worker_id}")
    check_protocol(request.worker_id, holder.worker.protocol_version)
    # The time is kept, so that a heartbeat with no news leaves the record as it was.
    joined_ms = holder.first_joined_unix_ms
    return MemberRecord(worker=holder.worker, status=request.status, first_joined_unix_ms=joined_ms)


def _first_joined_ms(
    request: registry_pb2.JoinRequest | registry_pb2.HeartbeatRequest, now_ms: int
) -> int:
    """When the worker first joined, by this replica's clock.

    Workers give an age and not a time, so that their clocks need not agree.
    """
    return max(0, now_ms - request.age_ms)


def _refuse_if_earlier(joined_ms: int, holder: MemberRecord) -> None:
    if joined_ms < holder.first_joined_unix_ms:
        worker = holder.worker
        place = f" (pid {worker.pid} on {worker.hostname})" if worker.pid else ""
        raise Superseded(f"a newer worker{place} has joined as {worker.id}")


def leave(holder: MemberRecord | None, request: registry_pb2.LeaveRequest) -> MemberRecord | None:
    """Deletes a worker's record, unless another incarnation has its id by now."""
    _require(worker_id=request.worker_id, incarnation=request.incarnation)
    return None if holder and holder.worker.incarnation == request.incarnation else holder


def member(record: MemberRecord) -> Member:
    return Member(worker=record.worker, status=record.status)


def publish(
    record: HandoffRecord | None, request: registry_pb2.PublishHandoffRequest
) -> HandoffRecord:
    """Creates a handoff's record. Publishing the same handoff again changes nothing."""
    handoff = request.handoff
    _require(id=handoff.id, owner=handoff.owner.id, digest=handoff.digest, secret=handoff.secret)
    if sum(len(table.block_ids) or 1 for table in handoff.block_tables) > MAX_BLOCKS:
        raise Invalid(f"block_tables hold more than {MAX_BLOCKS} blocks")
    if record is None:
        return HandoffRecord(
            handoff=handoff,
            state=fleet_pb2.HANDOFF_STATE_READY,
            deadline_unix_ms=request.deadline_unix_ms,
            findable_by_digest=request.findable_by_digest,
        )
    if record.handoff != handoff:
        raise Duplicate(f"another handoff has the id {handoff.id}")
    return record


def claim(record: HandoffRecord | None, request: registry_pb2.ClaimHandoffRequest) -> HandoffRecord:
    """Gives a handoff to one claimant, which may repeat a claim that names the handoff's id."""
    check_claim(request)
    if record is None:
        raise NotFound("the handoff is not published, or has ended")
    if not hmac.compare_digest(record.handoff.digest, request.digest):
        raise Denied("the handoff is of another prompt or model")
    is_retry = request.handoff_id and record.claimant_id == request.claimant_id
    if record.state == fleet_pb2.HANDOFF_STATE_CLAIMED and not is_retry:
        raise Taken(f"{record.claimant_id} has claimed the handoff")
    return _changed(record, state=fleet_pb2.HANDOFF_STATE_CLAIMED, claimant_id=request.claimant_id)


def check_claim(request: registry_pb2.ClaimHandoffRequest) -> None:
    _require(digest=request.digest, claimant_id=request.claimant_id)


def renew(record: HandoffRecord | None, request: registry_pb2.RenewHandoffRequest) -> HandoffRecord:
    """Moves a handoff's deadline, for the holder of its secret."""
    _require(handoff_id=request.handoff_id, secret=request.secret)
    if record is None:
        raise NotFound("the handoff is not published, or has ended")
    _check_secret(record, request.secret)
    return _changed(record, deadline_unix_ms=request.deadline_unix_ms)


def release(record: HandoffRecord | None, request: registry_pb2.ReleaseHandoffRequest) -> None:
    """Deletes a handoff's record, for the holder of its secret. Safe to repeat."""
    _require(handoff_id=request.handoff_id, secret=request.secret)
    if record is not None:
        _check_secret(record, request.secret)


def index(entry: HandoffIndex | None, handoff_id: str) -> HandoffIndex:
    """Adds a handoff to its digest's list. One that drops off returns at its next renewal."""
    ids = list(entry.handoff_ids) if entry else []
    if handoff_id not in ids:
        ids.append(handoff_id)
    return HandoffIndex(handoff_ids=ids[-_MAX_HANDOFFS_PER_DIGEST:])


def _changed(record: HandoffRecord, **fields: Any) -> HandoffRecord:
    changed = HandoffRecord()
    changed.CopyFrom(record)
    changed.MergeFrom(HandoffRecord(**fields))
    return changed


def _check_secret(record: HandoffRecord, secret: bytes) -> None:
    if not hmac.compare_digest(record.handoff.secret, secret):
        raise Denied("wrong secret")


def summary(record: HandoffRecord) -> fleet_pb2.HandoffSummary:
    """What ListHandoffs shows of a handoff, which leaves out its secret and its digest."""
    handoff = record.handoff
    tables = record.handoff.block_tables
    return fleet_pb2.HandoffSummary(
        id=handoff.id,
        state=record.state,
        owner_id=handoff.owner.id,
        claimant_id=record.claimant_id,
        num_tokens=handoff.num_tokens,
        num_blocks=sum(len(table.block_ids) for table in tables),
        deadline_unix_ms=record.deadline_unix_ms,
        request_id=handoff.origin.request_id,
        pinned_at_unix_ms=handoff.pinned_at_unix_ms,
        first_block_ids=tables[0].block_ids[:_LISTED_BLOCKS] if tables else (),
        is_loan=handoff.is_loan,
    )
