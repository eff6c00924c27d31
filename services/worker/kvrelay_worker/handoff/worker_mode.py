"""ControlService: the connector's end of the line to its worker's front end."""

import time
from collections.abc import AsyncIterator, Callable

from kvrelay import rpc
from kvrelay.discovery.membership import Membership
from kvrelay.outbox import Outbox
from kvrelay.tasks import until_first
from kvrelay.v1 import control_pb2 as pb
from kvrelay.v1.control_pb2_grpc import ControlServiceServicer
from kvrelay.v1.fleet_pb2 import Member
from kvrelay_worker.handoff.claimant import Pull

# A front end that is silent for this long is stuck, and must not be kept in the fleet.
_MAX_SILENCE_S = 5.0


def merge(engine: Member, front: pb.FrontReport) -> Member:
    """What the front end says stands, except that the two sides' counters add up."""
    member = Member(worker=engine.worker, status=engine.status)
    member.worker.ClearField("models")
    member.worker.MergeFrom(front.worker)
    member.status.MergeFrom(front.status)
    for name in "fallbacks", "local_prefills":
        for reason in set(getattr(engine.status, name)) & set(getattr(front.status, name)):
            getattr(member.status, name)[reason] += getattr(engine.status, name)[reason]
    return member


class ControlService(ControlServiceServicer):
    def __init__(
        self,
        membership: Membership,
        describe_engine: Callable[[], Member],
        release_tickets: Callable[[set[str]], None],
    ) -> None:
        self._membership = membership
        self._describe_engine = describe_engine
        self._release_tickets = release_tickets
        self._outbox: Outbox[Member | pb.PullOutcome] = Outbox()
        self._report = pb.FrontReport()
        self._heard_at = -_MAX_SILENCE_S

    def send_outcome(self, pull: Pull) -> None:
        outcome = pb.PullOutcome(
            handoff_id=pull.handle.handoff_id,
            failure=pull.failure or "",
            cached_tokens=pull.cached_tokens,
            claim_ms=pull.claim_ms,
            pull_ms=max((result.duration_ms for result in pull.results), default=0),
            transport=pull.results[0].transport if pull.results else "",
        )
        self._outbox.put(outcome)

    async def Attach(  # type: ignore[override]
        self, requests: AsyncIterator[pb.AttachRequest], context: rpc.Context
    ) -> None:
        await until_first(
            self._read(requests), self._write(context), self._membership.keep(self._describe)
        )

    def _describe(self) -> Member | None:
        if time.monotonic() - self._heard_at >= _MAX_SILENCE_S:
            return None
        return merge(self._describe_engine(), self._report)

    async def _read(self, requests: AsyncIterator[pb.AttachRequest]) -> None:
        async for request in requests:
            if request.release_tickets:
                self._release_tickets(set(request.release_tickets))
            if request.HasField("report"):
                self._report, self._heard_at = request.report, time.monotonic()
                self._outbox.put(merge(self._describe_engine(), self._report))

    async def _write(self, context: rpc.Context) -> None:
        while True:
            response = pb.AttachResponse()
            for item in await self._outbox.take():
                if isinstance(item, Member):
                    response.member.CopyFrom(item)
                else:
                    response.outcomes.append(item)
            await context.write(response)
