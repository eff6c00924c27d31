"""The owner's network calls: it publishes its pins in the registry, and answers its claimant."""

import asyncio
import contextlib
import logging
import time

import grpc

from kvrelay.discovery.replicas import REGISTRY_TIMEOUT_S, Replicas
from kvrelay.net import rpc
from kvrelay.net.addresses import Address, check_advertised
from kvrelay.tasks import is_set_within
from kvrelay.telemetry import logs
from kvrelay.v1 import owner_pb2 as pb
from kvrelay.v1 import registry_pb2
from kvrelay.v1.fleet_pb2 import Handoff, Worker
from kvrelay.v1.owner_pb2_grpc import OwnerServiceServicer, add_OwnerServiceServicer_to_server
from kvrelay_worker.handoff.escorts import Escorts
from kvrelay_worker.handoff.mode import Mode
from kvrelay_worker.handoff.owner import Owner, Pin, State
from kvrelay_worker.kv.plan import to_tables
from kvrelay_worker.settings import ConnectorSettings

log = logging.getLogger(__name__)

_EXPIRY_INTERVAL_S = 0.5
_MAX_RENEW_INTERVAL_S = 1.0
_PROGRESS_WAIT_S = 0.5
_NOT_PINNED = "the handoff's blocks are no longer pinned"


class OwnerService(OwnerServiceServicer):
    """The calls that a claimant and its ranks make to the owner. See owner.proto."""

    def __init__(self, owner: Owner, incarnation: str) -> None:
        self._owner = owner
        self._incarnation = incarnation
        # Set and replaced whenever any prompt progresses. Few are computed at once.
        self._progressed = asyncio.Event()
        self.num_waiters = 0

    def wake_waiters(self) -> None:
        self._progressed.set()
        self._progressed = asyncio.Event()

    async def AwaitProgress(
        self, request: pb.AwaitProgressRequest, context: rpc.Context
    ) -> pb.AwaitProgressResponse:
        deadline = time.monotonic() + _PROGRESS_WAIT_S
        self.num_waiters += 1
        try:
            while progress := self._owner.progress(request.handoff_id, request.secret):
                if progress.is_pinned or sum(map(len, progress.blocks)) > request.known_blocks:
                    break
                if not await is_set_within(self._progressed, deadline - time.monotonic()):
                    break
        finally:
            self.num_waiters -= 1
        if not progress:
            await context.abort(grpc.StatusCode.NOT_FOUND, "its prompt was preempted, or has ended")
        return pb.AwaitProgressResponse(
            block_tables=to_tables(progress.blocks),
            is_pinned=progress.is_pinned,
            next_token=progress.next_token,
        )

    async def RenewPin(
        self, request: pb.RenewPinRequest, context: rpc.Context
    ) -> pb.RenewPinResponse:
        if not self._owner.renew(request.handoff_id, request.secret):
            await context.abort(grpc.StatusCode.NOT_FOUND, _NOT_PINNED)
        return pb.RenewPinResponse()

    async def ReleasePin(
        self, request: pb.ReleasePinRequest, context: rpc.Context
    ) -> pb.ReleasePinResponse:
        self._owner.release(request.handoff_id, request.secret, request.was_pulled)
        return pb.ReleasePinResponse()

    async def Ping(self, request: pb.PingRequest, context: rpc.Context) -> pb.PingResponse:
        if request.incarnation != self._incarnation:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the worker has restarted")
        return pb.PingResponse()


class Publisher:
    """The owner's PinListener, which serves OwnerService and keeps pins in the registry.

    It runs on the network thread. `record` and the owner's callbacks are safe from any thread.
    """

    def __init__(
        self,
        settings: ConnectorSettings,
        worker: Worker,
        replicas: Replicas,
        mode: Mode,
        total_blocks: int,
    ) -> None:
        max_blocks = int(total_blocks * settings.max_pinned_fraction)
        self.owner = Owner(settings.pin_lease_seconds, time.monotonic, self, max_blocks)
        self._settings = settings
        self._worker = worker
        self._replicas = replicas
        self._mode = mode
        self._loop = asyncio.get_running_loop()
        self._escorts = Escorts(self._publish)
        self._service = OwnerService(self.owner, worker.incarnation)

    async def start(self) -> None:
        add = add_OwnerServiceServicer_to_server
        network = self._settings.network()
        self._server = rpc.Server(pb.DESCRIPTOR, add, self._service, network)
        address = await self._server.start(Address(self._settings.host, self._settings.owner_port))
        advertised = Address(self._settings.advertise_host, address.port)
        if not self._settings.control_dir:  # `kvrelay worker` has checked before it loaded.
            check_advertised(address.host, advertised)
        self._endpoint = str(advertised)

    async def expire_pins(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_INTERVAL_S)
            self.owner.expire()

    async def aclose(self) -> None:
        await self._escorts.aclose()
        await self._server.stop()

    def record(self, pin: Pin) -> Handoff:
        """The Handoff that describes a pin to its claimant."""
        return Handoff(
            id=pin.handoff_id,
            owner=self._worker,
            owner_endpoint=self._endpoint,
            digest=pin.digest,
            secret=pin.secret,
            block_tables=to_tables(pin.blocks),
            num_tokens=pin.num_tokens,
            lease_ms=round(pin.lease_s * 1000),
            origin=pin.origin,
            pinned_at_unix_ms=pin.pinned_at_unix_ms,
            is_loan=pin.is_loan,
            is_held=pin.is_held,
        )

    def progressed(self, pin: Pin) -> None:
        if self._service.num_waiters:  # One that comes later reads the new state itself.
            self._loop.call_soon_threadsafe(self._service.wake_waiters)

    def pinned(self, pin: Pin) -> None:
        pin.pinned_at_unix_ms = round(time.time() * 1000)
        self._escorts.begin(pin)
        # Otherwise the claimant is sent the record, and the registry's is only for people to see.
        if self._mode.is_looked_up:
            self._escorts.hurry(pin)

    def unpinned(self, pin: Pin) -> None:
        if pin.state is State.EXPIRED:
            log.warning(
                "handoff %s expired before it was pulled",
                pin.handoff_id,
                extra=logs.about(pin.origin.request_id),
            )
        self._escorts.end(pin)

    async def _publish(self, pin: Pin, unpinned: asyncio.Event) -> None:
        """Keeps a pin's record in the registry until the pin ends, and then releases it.

        One task makes all of a record's calls, so a late publish cannot undo its release.
        """
        replicas = self._replicas
        published = False
        interval_s = _MAX_RENEW_INTERVAL_S
        while not unpinned.is_set():
            deadline_unix_ms = round((time.time() + pin.deadline - time.monotonic()) * 1000)
            with contextlib.suppress(grpc.aio.AioRpcError):  # Tried again after the interval.
                if not (published and await self._renew(pin, deadline_unix_ms)):
                    request = registry_pb2.PublishHandoffRequest(
                        handoff=self.record(pin),
                        deadline_unix_ms=deadline_unix_ms,
                        findable_by_digest=self._mode.is_looked_up,
                    )
                    response = await replicas.stub.PublishHandoff(
                        request, timeout=REGISTRY_TIMEOUT_S
                    )
                    published = True
                    interval_s = min(interval_s, response.lease_ms / 1000 / 4)
            await is_set_within(unpinned, interval_s)
        release = registry_pb2.ReleaseHandoffRequest(handoff_id=pin.handoff_id, secret=pin.secret)
        with contextlib.suppress(grpc.aio.AioRpcError):  # The record's lease ends it anyway.
            await replicas.stub.ReleaseHandoff(release, timeout=REGISTRY_TIMEOUT_S)

    async def _renew(self, pin: Pin, deadline_unix_ms: int) -> bool:
        request = registry_pb2.RenewHandoffRequest(
            handoff_id=pin.handoff_id, secret=pin.secret, deadline_unix_ms=deadline_unix_ms
        )
        try:
            await self._replicas.stub.RenewHandoff(request, timeout=REGISTRY_TIMEOUT_S)
        except grpc.aio.AioRpcError:
            return False
        return True
