"""The front end's client of the connector in its engine. `handoff/worker_mode.py` serves it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvrelay import rpc
from kvrelay.network import PRIVATE
from kvrelay.outbox import Outbox
from kvrelay.tasks import until_first
from kvrelay.v1 import control_pb2 as pb
from kvrelay.v1.control_pb2_grpc import ControlServiceStub
from kvrelay.v1.fleet_pb2 import Member

_CHECK_INTERVAL_S = 0.25
_MAX_QUIET_CHECKS = 6


class ConnectorClient:
    def __init__(self, socket_path: Path) -> None:
        # The whole worker, as the connector last described it.
        self.member = Member()
        self._socket_path = socket_path
        self._unanswered_checks = 0
        self._num_waiting = self._steps = self._stalled_checks = 0
        self._outbox: Outbox[pb.FrontReport | str] = Outbox()
        self._outcomes: dict[str, asyncio.Future[pb.PullOutcome]] = {}

    async def run(
        self, report: Callable[[], pb.FrontReport], drain_and_exit: Callable[[str], None]
    ) -> None:
        """Keeps the worker in the fleet until cancelled. Ends if the engine does."""
        async with rpc.channel(f"unix:{self._socket_path}", PRIVATE) as channel:
            call = ControlServiceStub(channel).Attach()
            await until_first(
                self._report(report), self._write(call), self._read(call, drain_and_exit)
            )

    def silent_s(self) -> float:
        """Counted in checks and not by the clock, so that a pause of this process is left out."""
        return self._unanswered_checks * _CHECK_INTERVAL_S

    @contextlib.contextmanager
    def expecting_steps(self) -> Iterator[None]:
        """Wraps each wait for an output. The engine steps even while its requests all wait."""
        self._num_waiting += 1
        try:
            yield
        finally:
            self._num_waiting -= 1

    def stalled_s(self) -> float:
        """How long the engine has had work, and has begun no new step."""
        return self._stalled_checks * _CHECK_INTERVAL_S

    def cancel(self, handoff_id: str) -> None:
        """Ends the pin of a handoff that this worker owns, or keeps it from starting."""
        self._outbox.put(handoff_id)

    @contextlib.contextmanager
    def outcome(self, handoff_id: str) -> Iterator[asyncio.Future[pb.PullOutcome]]:
        """How this engine's pull of the handoff ends."""
        self._outcomes[handoff_id] = asyncio.get_running_loop().create_future()
        try:
            yield self._outcomes[handoff_id]
        finally:
            del self._outcomes[handoff_id]

    async def _report(self, report: Callable[[], pb.FrontReport]) -> None:
        """Sends a report only once the last is answered, or a frozen engine's would pile up."""
        sent, quiet_checks = None, 0
        while True:
            latest, quiet_checks = report(), quiet_checks + 1
            self._stalled_checks = self._stalled_checks + 1 if self._num_waiting else 0
            is_due = self.member.status.pinned_blocks or quiet_checks >= _MAX_QUIET_CHECKS
            if self._unanswered_checks:
                self._unanswered_checks += 1
            elif latest != sent or is_due:
                self._outbox.put(latest)
                sent, quiet_checks, self._unanswered_checks = latest, 0, 1
            await asyncio.sleep(_CHECK_INTERVAL_S)

    async def _write(self, call: Any) -> None:
        while True:
            request = pb.AttachRequest()
            for item in await self._outbox.take():
                if isinstance(item, str):
                    request.cancel_handoff_ids.append(item)
                else:
                    request.report.CopyFrom(item)
            await call.write(request)

    async def _read(self, call: Any, drain_and_exit: Callable[[str], None]) -> None:
        async for response in call:
            if response.exit_error:
                drain_and_exit(response.exit_error)
            if response.HasField("member"):
                self.member, self._unanswered_checks = response.member, 0
                if response.steps != self._steps:
                    self._steps, self._stalled_checks = response.steps, 0
            for outcome in response.outcomes:
                waiter = self._outcomes.get(outcome.handoff_id)
                if waiter and not waiter.done():
                    waiter.set_result(outcome)
