"""Keeps a worker listed in the registry: it joins, sends heartbeats, and leaves."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import grpc

from kvrelay.discovery.replicas import REGISTRY_TIMEOUT_S, Replicas
from kvrelay.errors import SetupError
from kvrelay.fleet.protocol import why_foreign
from kvrelay.net import rpc
from kvrelay.tasks import is_set_within
from kvrelay.telemetry.logs import OutageLog
from kvrelay.v1 import registry_pb2 as pb
from kvrelay.v1.fleet_pb2 import Member, Worker

log = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 0.3
_MAX_INTERVAL_S = 2.0


class Unwelcome(SetupError):
    """This worker must stop: a later one has its id, or the registry is of another release."""


def _urgent_part(member: Member) -> tuple[object, ...]:
    """What decides whether a worker gets requests at all. The rest is load and counters."""
    status = member.status
    return member.worker, status.state, status.role


class Membership:
    """One worker's lease in the registry."""

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        # While this is false, handoffs do not wait for the registry.
        self.reachable = True
        # The worker as it last joined. A heartbeat carries only its status.
        self._joined_as: Worker | None = None
        # What was last sent, even in a call that failed. A registry whose store is down fails a
        # join and still lists the worker, which must therefore leave.
        self._reported: Member | None = None
        # The incarnation that has joined, and when it first did.
        self._joined_incarnation = ""
        self._first_joined_at = 0.0
        # The longest and the shortest time between heartbeats. The registry sets both.
        self._max_interval_s = _MAX_INTERVAL_S
        self._min_interval_s = 0.0
        self._has_news = asyncio.Event()
        self._outage = OutageLog(log)

    @property
    def has_joined(self) -> bool:
        """Whether a registry has admitted the worker. An outage does not undo that."""
        return self._joined_as is not None

    def check_now(self) -> None:
        """Has `keep` look at the worker at once, so that news does not wait for two timers."""
        self._has_news.set()

    async def keep(self, describe: Callable[[], Member | None]) -> None:
        """Reports what `describe` returns to the registry, and leaves when it is cancelled.

        While `describe` returns None, the lease is not renewed. Raises Unwelcome.
        """
        sent = None
        sent_at = 0.0
        try:
            while True:
                self._has_news.clear()
                member = describe()
                if member and self._is_due(member, sent, time.monotonic() - sent_at):
                    sent = member
                    sent_at = time.monotonic()
                    await self._report(member)
                await is_set_within(self._has_news, _CHECK_INTERVAL_S)
        finally:
            await self.leave()

    def _is_due(self, member: Member, sent: Member | None, since_s: float) -> bool:
        if not (sent and self.reachable) or _urgent_part(member) != _urgent_part(sent):
            return True
        if since_s < self._min_interval_s:
            return False
        return member != sent or since_s >= self._max_interval_s

    async def _report(self, member: Member) -> None:
        self._reported = member
        try:
            if not (self._joined_as == member.worker and await self._heartbeat(member)):
                await self._join(member)
        except grpc.aio.AioRpcError as error:
            cause = rpc.cause_of(error)
            if error.code() is grpc.StatusCode.ALREADY_EXISTS:
                raise Unwelcome(f"{cause}; give each worker its own --worker-id") from None
            self._outage.failed(f"no lease from the registry at {self.replicas.address}", cause)
            self.reachable = False
            self.replicas.try_next()
        else:
            self._outage.worked(f"the registry at {self.replicas.address} has given a lease")
            self.reachable = True

    def _age_ms(self, member: Member) -> int:
        """The time since this incarnation first joined. 0: it has not yet."""
        if self._joined_incarnation != member.worker.incarnation:
            return 0
        return max(1, round((time.monotonic() - self._first_joined_at) * 1000))

    async def _heartbeat(self, member: Member) -> bool:
        """Renews the lease. False if the registry has none, so that the worker must join again."""
        request = pb.HeartbeatRequest(
            worker_id=member.worker.id,
            incarnation=member.worker.incarnation,
            status=member.status,
            age_ms=self._age_ms(member),
        )
        try:
            response = await self.replicas.stub.Heartbeat(request, timeout=REGISTRY_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                return False
            raise
        self._min_interval_s = response.pause_ms / 1000
        return True

    async def _join(self, member: Member) -> None:
        request = pb.JoinRequest(
            worker=member.worker, status=member.status, age_ms=self._age_ms(member)
        )
        response = await self.replicas.stub.Join(request, timeout=REGISTRY_TIMEOUT_S)
        registry = f"the registry at {self.replicas.address}"
        if why := why_foreign(registry, response.protocol_version):
            raise Unwelcome(why)
        self._joined_as = Worker()
        self._joined_as.CopyFrom(member.worker)
        self._min_interval_s = 0.0
        if not request.age_ms:
            self._joined_incarnation = member.worker.incarnation
            self._first_joined_at = time.monotonic()
        self._max_interval_s = min(_MAX_INTERVAL_S, response.lease_ms / 1000 / 4)
        log.info("joined the fleet at %s as %s", self.replicas.address, member.worker.id)

    async def leave(self) -> None:
        if self._reported:
            worker = self._reported.worker
            request = pb.LeaveRequest(worker_id=worker.id, incarnation=worker.incarnation)
            with contextlib.suppress(grpc.aio.AioRpcError):  # The lease ends it anyway.
                await self.replicas.stub.Leave(request, timeout=REGISTRY_TIMEOUT_S)
            self._reported = None
            self._joined_as = None
