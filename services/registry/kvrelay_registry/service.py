"""The gRPC service that registry.proto specifies."""

import contextlib
import time
from collections.abc import AsyncIterator

import grpc

from kvrelay.fleet.protocol import PROTOCOL_VERSION
from kvrelay.net.rpc import Context
from kvrelay.telemetry.tracing import Span
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import Handoff
from kvrelay.v1.registry_pb2_grpc import RegistryServiceServicer
from kvrelay_registry import rules
from kvrelay_registry.members import Members
from kvrelay_registry.metrics import Metrics
from kvrelay_registry.records import Records
from kvrelay_registry.store import Store, StoreUnavailable, Table
from kvrelay_registry.watch import WorkerWatch

# A summary takes reading its whole record, and status pages ask every second.
_MAX_LISTED = 256
_MAX_LISTED_BYTES = 1 << 20
# The target for the whole fleet. Each costs most of a millisecond, here and in each watcher.
_HEARTBEATS_PER_S = 250

_CODES = {
    rules.Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    rules.NotFound: grpc.StatusCode.NOT_FOUND,
    rules.Taken: grpc.StatusCode.FAILED_PRECONDITION,
    rules.Foreign: grpc.StatusCode.FAILED_PRECONDITION,
    rules.Superseded: grpc.StatusCode.ALREADY_EXISTS,
    rules.Duplicate: grpc.StatusCode.ALREADY_EXISTS,
    rules.Denied: grpc.StatusCode.PERMISSION_DENIED,
}


def _trace(name: str, handoff: Handoff, started_s: float) -> None:
    if parent := handoff.origin.traceparent:
        Span(name, parent, started_s).end(request_id=handoff.origin.request_id)


class RegistryService(RegistryServiceServicer):
    """Serves each call by applying its rule to the store, and turns refusals into statuses."""

    def __init__(self, store: Store, watch: WorkerWatch, metrics: Metrics, lease_s: float) -> None:
        self._metrics = metrics
        self._members = Members(store, watch, lease_s)
        # The owner renews a handoff's record as it renews its own lease, so both lapse together.
        self._handoffs = Records(store, Table.HANDOFFS, pb.HandoffRecord, lease_s)
        self._digests = Records(store, Table.DIGESTS, pb.HandoffIndex, lease_s)
        self._watch = watch
        self._lease_ms = round(lease_s * 1000)

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinResponse:
        async with self._call("Join", context):
            await self._members.join(request)
        return pb.JoinResponse(lease_ms=self._lease_ms, protocol_version=PROTOCOL_VERSION)

    async def Heartbeat(
        self, request: pb.HeartbeatRequest, context: Context
    ) -> pb.HeartbeatResponse:
        async with self._call("Heartbeat", context):
            await self._members.heartbeat(request)
        pause_ms = self._watch.num_stored() * 1000 // _HEARTBEATS_PER_S
        return pb.HeartbeatResponse(pause_ms=min(pause_ms, self._lease_ms // 3))

    async def Leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveResponse:
        async with self._call("Leave", context):
            await self._members.leave(request)
        return pb.LeaveResponse()

    async def ListWorkers(
        self, request: pb.ListWorkersRequest, context: Context
    ) -> pb.ListWorkersResponse:
        async with self._call("ListWorkers", context):
            return pb.ListWorkersResponse(members=await self._members.all())

    async def WatchWorkers(
        self, request: pb.WatchWorkersRequest, context: Context
    ) -> AsyncIterator[pb.WatchWorkersResponse]:
        async with (
            self._call("WatchWorkers", context),
            contextlib.aclosing(self._watch.responses()) as responses,
        ):
            rules.check_protocol("the gateway", request.protocol_version)
            async for response in responses:
                response.protocol_version = PROTOCOL_VERSION
                yield response

    async def PublishHandoff(
        self, request: pb.PublishHandoffRequest, context: Context
    ) -> pb.PublishHandoffResponse:
        started_s = time.time()
        async with self._call("PublishHandoff", context):
            record = await self._handoffs.apply(request.handoff.id, rules.publish, request)
            await self._index(record)
        _trace("registry.publish", request.handoff, started_s)
        return pb.PublishHandoffResponse(lease_ms=self._lease_ms)

    async def ClaimHandoff(
        self, request: pb.ClaimHandoffRequest, context: Context
    ) -> pb.ClaimHandoffResponse:
        started_s = time.time()
        async with self._call("ClaimHandoff", context):
            if request.handoff_id:
                record = await self._handoffs.apply(request.handoff_id, rules.claim, request)
            else:
                record = await self._claim_by_digest(request)
        _trace("registry.claim", record.handoff, started_s)
        return pb.ClaimHandoffResponse(handoff=record.handoff)

    async def RenewHandoff(
        self, request: pb.RenewHandoffRequest, context: Context
    ) -> pb.RenewHandoffResponse:
        async with self._call("RenewHandoff", context):
            record = await self._handoffs.apply(request.handoff_id, rules.renew, request)
            await self._index(record)
        return pb.RenewHandoffResponse()

    async def ReleaseHandoff(
        self, request: pb.ReleaseHandoffRequest, context: Context
    ) -> pb.ReleaseHandoffResponse:
        async with self._call("ReleaseHandoff", context):
            await self._handoffs.apply(request.handoff_id, rules.release, request)
        return pb.ReleaseHandoffResponse()

    async def ListHandoffs(
        self, request: pb.ListHandoffsRequest, context: Context
    ) -> pb.ListHandoffsResponse:
        async with self._call("ListHandoffs", context):
            self._watch.require_store()
            records, total = await self._handoffs.sample(_MAX_LISTED, _MAX_LISTED_BYTES)
        records.sort(key=lambda record: record.handoff.id)
        return pb.ListHandoffsResponse(handoffs=map(rules.summary, records), total=total)

    @contextlib.asynccontextmanager
    async def _call(self, method: str, context: Context) -> AsyncIterator[None]:
        """Counts a call, and ends it with the gRPC status that matches its error, if any."""
        try:
            yield
        except rules.Refusal as refusal:
            code = _CODES[type(refusal)]
            message = str(refusal)
        except StoreUnavailable as error:
            code = grpc.StatusCode.UNAVAILABLE
            message = f"the store is down: {error}"
        else:
            self._metrics.calls.labels(method, "OK").inc()
            return
        self._metrics.calls.labels(method, code.name).inc()
        await context.abort(code, message)

    async def _index(self, record: pb.HandoffRecord) -> None:
        if record.findable_by_digest:
            await self._digests.apply(record.handoff.digest.hex(), rules.index, record.handoff.id)

    async def _claim_by_digest(self, request: pb.ClaimHandoffRequest) -> pb.HandoffRecord:
        """Claims the newest unclaimed handoff that has the request's digest."""
        rules.check_claim(request)
        entry = await self._digests.get(request.digest.hex())
        for handoff_id in reversed(entry.handoff_ids) if entry else ():
            with contextlib.suppress(rules.Refusal):
                return await self._handoffs.apply(handoff_id, rules.claim, request)
        raise rules.NotFound("no unclaimed handoff has this digest")
