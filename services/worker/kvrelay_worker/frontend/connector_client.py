"""The front end's client of the connector in its engine. `handoff/worker_mode.py` serves it."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

from kvrelay.net.outbox import Outbox
from kvrelay.net.pipe import Pipe
from kvrelay.scheduling.pull_time import PullTimer
from kvrelay.tasks import until_first
from kvrelay.v1 import control_pb2 as pb
from kvrelay.v1.fleet_pb2 import Handoff, Member, WorkerStatus
from kvrelay_worker.frontend.peers.prefill_client import Prefilled

T = TypeVar("T")

_CHECK_INTERVAL_S = 0.25
_MAX_QUIET_CHECKS = 6
# The connector sends a pull's outcome before the engine's first output, so there is seldom a wait.
_OUTCOME_TIMEOUT_S = 30.0


class ConnectorClient:
    """Sends the connector reports and commands, and hears of its pulls, pins and liveness."""

    def __init__(self, socket_path: Path, pull_timer: PullTimer) -> None:
        self._pull_timer = pull_timer
        # The whole worker, as the connector last described it.
        self.member = Member()
        self.has_joined = False
        # Set while someone waits for that to be described again.
        self._next_member: asyncio.Event | None = None
        self._socket_path = socket_path
        self._unanswered_checks = 0
        # The requests that wait for an output of the engine.
        self.num_waiting = 0
        self._steps = 0
        self._stalled_checks = 0
        self._outbox: Outbox[pb.AttachRequest] = Outbox()
        # By handoff id: the connector's word on a pull or a handoff, once it comes.
        self._answers: dict[str, asyncio.Future[Any]] = {}

    async def run(
        self, report: Callable[[], pb.FrontReport], drain_and_exit: Callable[[str], None]
    ) -> None:
        """Keeps the worker in the fleet until cancelled. Ends if the engine does."""
        _, pipe = await asyncio.get_running_loop().create_unix_connection(
            lambda: Pipe(pb.AttachResponse), str(self._socket_path)
        )
        with contextlib.closing(pipe):
            await until_first(
                self._report(report),
                self._outbox.pour(pipe, _merged),
                pipe.read(functools.partial(self._take, drain_and_exit)),
            )

    async def fresh_status(self) -> WorkerStatus:
        """The worker's status as of the connector's next answer, which the next check asks for."""
        self._next_member = self._next_member or asyncio.Event()
        await self._next_member.wait()
        return self.member.status

    def silent_s(self) -> float:
        """How long the connector has left a report unanswered.

        It is counted in checks and not by the clock, so that a pause of this process is left out.
        """
        return self._unanswered_checks * _CHECK_INTERVAL_S

    async def expecting_steps(self, output: Awaitable[T]) -> T:
        """Waits for an output. Meanwhile `stalled_s` grows, unless the engine steps.

        A healthy engine steps even while its requests all wait.
        """
        self.num_waiting += 1
        try:
            return await output
        finally:
            self.num_waiting -= 1

    def stalled_s(self) -> float:
        """How long the engine has had work, and has begun no new step."""
        return self._stalled_checks * _CHECK_INTERVAL_S

    @contextlib.contextmanager
    def pinning(self, handoff_id: str) -> Iterator[None]:
        """Wraps the life of a pin that a peer has asked for, and ends the pin with it."""
        try:
            yield
        finally:
            self.cancel(handoff_id)

    def pulled(self, handoff_id: str) -> None:
        """Ends the pin of a handoff that this worker owns, and whose claimant has all of it."""
        self._outbox.put(pb.AttachRequest(pulled_handoff_ids=[handoff_id]))

    def cancel(self, handoff_id: str) -> None:
        """Ends the pin of a handoff that this worker owns, or keeps it from starting."""
        self._outbox.put(pb.AttachRequest(cancel_handoff_ids=[handoff_id]))

    def stop(self, handoff_id: str) -> None:
        """Ends a running request at its next token, and pins its KV. `cancel` undoes the pin."""
        self._outbox.put(pb.AttachRequest(stop_handoff_ids=[handoff_id]))

    def forget_stop(self, handoff_id: str) -> None:
        """Leaves the pin of a request that has stopped to its claimant, or its lease."""
        self._outbox.put(pb.AttachRequest(stopped_handoff_ids=[handoff_id]))

    async def pull(
        self,
        prefilled: Prefilled,
        submit: Coroutine[Any, Any, object],
        on_outcome: Callable[[asyncio.Future[pb.PullOutcome]], None] = lambda _: None,
    ) -> pb.PullOutcome:
        """Runs `submit`, which gives the engine the handoff, until it returns or the pull fails."""
        handoff = prefilled.response.handoff
        with self._answer(handoff.id) as ended:
            # Release it with the pull: an unstreamed request's first output is its last.
            ended.add_done_callback(lambda _: prefilled.release(was_pulled(ended)))
            ended.add_done_callback(on_outcome)
            # Do not wait for the engine's own error, which a read that is still writing delays.
            await until_first(submit, _until_failed(ended))
            async with asyncio.timeout(_OUTCOME_TIMEOUT_S):
                outcome: pb.PullOutcome = await ended
        # A pull ahead waits for prefill, so its time says nothing of the transfer rate.
        if not (outcome.failure or prefilled.response.is_early):
            num_tokens = handoff.num_tokens - outcome.cached_tokens
            self._pull_timer.pulled(num_tokens, outcome.pull_ms / 1000)
        return outcome

    async def loan(self, handoff_id: str, submit: Coroutine[Any, Any, object]) -> Handoff | None:
        """Runs `submit`, which asks the engine for the loan. None if it gave none."""
        with self._answer(handoff_id) as answered:
            await submit
            handoff: Handoff = await answered
        return handoff if handoff.num_tokens else None

    @contextlib.contextmanager
    def on_announcement(self, handoff_id: str, take: Callable[[Handoff], None]) -> Iterator[None]:
        """`take` gets the record of a prompt to be pulled ahead, if that takes several steps."""
        with self._answer(handoff_id) as announced:
            announced.add_done_callback(lambda _: take(announced.result()))
            yield

    @contextlib.contextmanager
    def _answer(self, handoff_id: str) -> Iterator[asyncio.Future[Any]]:
        """A future for what the connector next says of a handoff."""
        self._answers[handoff_id] = asyncio.get_running_loop().create_future()
        try:
            yield self._answers[handoff_id]
        finally:
            del self._answers[handoff_id]

    async def _report(self, report: Callable[[], pb.FrontReport]) -> None:
        """Reports the front end's status when it changes or is due, and counts silent checks.

        A report is sent only once the last is answered, or a frozen engine's would pile up.
        """
        sent = None
        quiet_checks = 0
        while True:
            latest = report()
            quiet_checks += 1
            self._stalled_checks = self._stalled_checks + 1 if self.num_waiting else 0
            awaits_news = self.member.status.pinned_blocks or not self.has_joined
            is_due = awaits_news or quiet_checks >= _MAX_QUIET_CHECKS
            if self._unanswered_checks:
                self._unanswered_checks += 1
            elif latest != sent or is_due or self._next_member:
                self._outbox.put(pb.AttachRequest(report=latest))
                sent = latest
                quiet_checks = 0
                self._unanswered_checks = 1
            await asyncio.sleep(_CHECK_INTERVAL_S)

    def _take(self, drain_and_exit: Callable[[str], None], response: pb.AttachResponse) -> None:
        self.has_joined = response.has_joined
        if response.exit_error:
            drain_and_exit(response.exit_error)
        if response.HasField("member"):
            self.member = response.member
            self._unanswered_checks = 0
            if self._next_member:
                self._next_member.set()
                self._next_member = None
            if response.steps != self._steps:
                self._steps = response.steps
                self._stalled_checks = 0
        answers = [(outcome.handoff_id, outcome) for outcome in response.outcomes]
        for handoff_id, answer in answers + [(one.id, one) for one in response.announcements]:
            waiter = self._answers.get(handoff_id)
            if waiter and not waiter.done():
                waiter.set_result(answer)
        for handoff in response.announcements:
            # Its borrower has left, and that cancel may have overtaken the engine's request.
            if handoff.is_loan and handoff.id not in self._answers:
                self.cancel(handoff.id)


def _merged(requests: list[pb.AttachRequest]) -> pb.AttachRequest:
    merged = pb.AttachRequest()
    for request in requests:
        merged.MergeFrom(request)  # No two of them have a report.
    return merged


def was_pulled(ended: asyncio.Future[pb.PullOutcome]) -> bool:
    """Whether a pull that has ended was whole."""
    if ended.cancelled():
        return False
    outcome = ended.result()
    return bool(outcome.transport) and not (outcome.failure or outcome.is_void)


async def _until_failed(ended: asyncio.Future[pb.PullOutcome]) -> None:
    """Returns if the pull fails or is void. If it succeeds, this waits until it is cancelled."""
    outcome = await asyncio.shield(ended)
    if not (outcome.failure or outcome.is_void):
        await asyncio.Future()
