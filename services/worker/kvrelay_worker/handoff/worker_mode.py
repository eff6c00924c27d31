"""The connector under `kvrelay worker`, whose front end reaches it over a private Unix socket."""

import asyncio
import math
import multiprocessing
import time
from contextlib import AsyncExitStack, closing
from typing import Any

from kvrelay.discovery.membership import Membership, Unwelcome
from kvrelay.errors import SetupError
from kvrelay.net.outbox import Outbox
from kvrelay.net.pipe import Pipe
from kvrelay.scheduling.pace import tokens_per_s
from kvrelay.tasks import Tasks, until_first
from kvrelay.v1 import control_pb2 as pb
from kvrelay.v1.fleet_pb2 import Handoff, Member
from kvrelay_worker import transfer_params
from kvrelay_worker.handoff.mailbox import Mailbox, News
from kvrelay_worker.handoff.mode import Describe
from kvrelay_worker.handoff.owner import Owner
from kvrelay_worker.settings import ConnectorSettings
from kvrelay_worker.transfer_params import TransferParams

# A front end that is silent for this long is stuck, and must not be kept in the fleet.
_MAX_SILENCE_S = 5.0


class WorkerMode:
    """Serves the front end, and keeps the worker in the fleet while that reports. See Mode."""

    is_looked_up = False
    # So that the front end hears of the failure, and can try another prefill worker.
    fails_unclaimed = True

    def __init__(self, settings: ConnectorSettings, mailbox: Mailbox) -> None:
        self._settings = settings
        self._mailbox = mailbox
        self._outbox: Outbox[Member | News | Unwelcome] = Outbox()
        self._report = pb.FrontReport()
        self._heard_at = -_MAX_SILENCE_S

    def read_request(self, params: Any, may_be_prefill: bool) -> pb.KvRequest:
        """The front end's KvRequest. It can be trusted, as the front end drops a client's own."""
        return transfer_params.read_request(params)

    def reply(self, handoff: Handoff) -> TransferParams:
        return transfer_params.to_params(handoff)

    async def start(
        self, stack: AsyncExitStack, membership: Membership, owner: Owner, describe: Describe
    ) -> None:
        self._membership = membership
        self._owner = owner
        self._describe_engine = describe
        loop = asyncio.get_running_loop()
        self._mailbox.subscribe(lambda news: loop.call_soon_threadsafe(self._outbox.put, news))
        tasks = Tasks()
        stack.push_async_callback(tasks.cancel)

        def accept() -> Pipe[pb.AttachRequest]:
            return Pipe(pb.AttachRequest, lambda pipe: tasks.spawn(self._serve(pipe)))

        server = await loop.create_unix_server(accept, str(self._settings.control_socket))
        stack.callback(server.close)

    async def run(self) -> None:
        """Stops the engine if its front end dies. Left alone, it would keep its memory."""
        parent = multiprocessing.parent_process()
        while parent is None or parent.is_alive():
            await asyncio.sleep(1)
        raise SetupError("the front end has died")

    async def _serve(self, pipe: Pipe[pb.AttachRequest]) -> None:
        with closing(pipe):
            writing = self._outbox.pour(pipe, self._response)
            await until_first(pipe.read(self._obey), writing, self._stay_listed())

    async def _stay_listed(self) -> None:
        try:
            await self._membership.keep(self._describe)
        except Unwelcome as error:
            self._outbox.put(error)
            await asyncio.Future()  # The front end needs the pipe while it drains.

    def _describe(self) -> Member | None:
        if time.monotonic() - self._heard_at >= _MAX_SILENCE_S:
            return None
        return _merge(self._describe_engine(), self._report)

    def _obey(self, request: pb.AttachRequest) -> None:
        stops = self._mailbox.wanted_stops.union(request.stop_handoff_ids)
        ended = *request.cancel_handoff_ids, *request.stopped_handoff_ids
        self._mailbox.wanted_stops = stops.difference(ended)
        for handoff_id in request.pulled_handoff_ids:
            self._owner.pulled(handoff_id)
        for handoff_id in request.cancel_handoff_ids:
            self._owner.cancel(handoff_id)
        if request.HasField("report"):
            self._report = request.report
            self._heard_at = time.monotonic()
            self._membership.check_now()
            self._outbox.put(_merge(self._describe_engine(), self._report))

    def _response(self, items: list[Member | News | Unwelcome]) -> pb.AttachResponse:
        response = pb.AttachResponse(steps=self._mailbox.steps)
        response.has_joined = self._membership.has_joined
        for item in items:
            if isinstance(item, Member):
                response.member.CopyFrom(item)
            elif isinstance(item, Handoff):
                response.announcements.append(item)
            elif isinstance(item, Unwelcome):
                response.exit_error = str(item)
            else:
                response.outcomes.append(item)
        return response


def _merge(engine: Member, front: pb.FrontReport) -> Member:
    """The whole worker: the front end's report overrides the engine's, but their counters add."""
    member = Member(worker=engine.worker, status=engine.status)
    member.worker.ClearField("models")
    member.worker.MergeFrom(front.worker)
    member.status.MergeFrom(front.status)
    status = member.status
    status.queued_tokens = engine.status.queued_tokens + front.status.queued_tokens
    status.saturated = (
        status.queued_tokens > (tokens_per_s(status) or math.inf) * status.pace.ttft_goal_s
    )
    for name in "fallbacks", "local_prefills", "failed_loans":
        for reason in set(getattr(engine.status, name)) & set(getattr(front.status, name)):
            getattr(member.status, name)[reason] += getattr(engine.status, name)[reason]
    return member
